/* Completion channels and asynchronous events. */
#include "verbs.h"

#include <infiniband/mlx5dv.h>

static int cq_context;

static struct endpoint *connected_with_channel(void)
{
    struct ibv_comp_channel *channel = ibv_create_comp_channel(default_pd->context);
    CHECK(channel);
    struct ibv_cq *cq = ibv_create_cq(default_pd->context, 64, &cq_context, channel, 0);
    CHECK(cq);
    return connected(.cq = cq, .depth = 16);
}

static void arm(struct endpoint *e, bool solicited_only)
{
    CHECK_EQ(ibv_req_notify_cq(e->cq, solicited_only), 0);
}

/* Sleeps in the kernel, so the card must raise the event with no help from this thread. */
static void take_event(struct endpoint *e)
{
    struct ibv_cq *cq;
    void *context;
    CHECK_EQ(ibv_get_cq_event(e->cq->channel, &cq, &context), 0);
    CHECK(cq == e->cq && context == &cq_context);
    ibv_ack_cq_events(cq, 1);
}

#define expect_no_event(e) (linger(), CHECK(!readable((e)->cq->channel->fd)))

/* Both sides call this to give each of them one completion, which they leave in the CQ. */
static void send_one(struct endpoint *e, unsigned flags)
{
    if (!parent)
        post_receive(e, 0, (struct ibv_sge){0});
    barrier();
    if (parent)
        post(e, SEND, .flags = flags);
}

CASE(armed_queue_wakes_a_sleeper)
{
    struct endpoint *e = connected_with_channel();
    for (int round = 0; round < 200; round++) {
        note("round %d", round);
        arm(e, false);
        send_one(e, 0);
        take_event(e);
        struct ibv_wc wc;
        CHECK(poll_once(e, &wc));
        CHECK_EQ(wc.status, IBV_WC_SUCCESS);
    }
}

/* As UCX does it: a store to the doorbell record, and no call. */
CASE(program_arms_its_own_queue)
{
    enum { ARM_REQUEST = 1 };
    struct endpoint *e = connected_with_channel();
    struct mlx5dv_cq cq = {0};
    struct mlx5dv_obj objects = {.cq = {e->cq, &cq}};
    CHECK_EQ(mlx5dv_init_obj(&objects, MLX5DV_OBJ_CQ), 0);
    for (unsigned round = 0; round < 20; round++) {
        note("round %u", round);
        __atomic_store_n(&cq.dbrec[ARM_REQUEST], htobe32((round & 3) << 28 | round), __ATOMIC_RELEASE);
        send_one(e, 0);
        take_event(e);
        expect_success(e);
    }
    expect_no_event(e);
}

CASE(first_write_establishes_a_connection)
{
    struct endpoint *e = new_endpoint();
    meet_peer(e);
    bring_up_to(e, parent ? IBV_QPS_RTS : IBV_QPS_RTR);
    struct region region = shared(new_region(8));
    if (parent) {
        perform(e, WRITE, .local = local(&region, 0, 8), .remote = remote(&region, 0));
        return;
    }
    struct ibv_async_event event;
    CHECK_EQ(ibv_get_async_event(default_pd->context, &event), 0);
    CHECK_EQ(event.event_type, IBV_EVENT_COMM_EST);
    ibv_ack_async_event(&event);
}

CASE(one_event_for_each_arming)
{
    struct endpoint *e = connected_with_channel();
    send_one(e, 0);
    expect_success(e);
    expect_no_event(e);

    arm(e, false);
    expect_no_event(e);
    for (int i = 0; i < 3; i++) {
        send_one(e, 0);
        expect_success(e);
    }
    take_event(e);
    expect_no_event(e);
}

CASE(solicited_events)
{
    struct endpoint *e = connected_with_channel();
    arm(e, true);
    send_one(e, 0);
    expect_success(e);
    expect_no_event(e);

    send_one(e, IBV_SEND_SOLICITED);
    if (!parent)
        take_event(e);
    expect_success(e);
    expect_no_event(e);
}

CASE(errors_count_as_solicited)
{
    struct endpoint *e = connected_with_channel();
    post_receive(e, 0, (struct ibv_sge){0});
    arm(e, true);
    move_to(e, IBV_QPS_ERR);
    take_event(e);
    expect(e, IBV_WC_WR_FLUSH_ERR);
}

/* ibv_destroy_cq waits for as many acknowledgements as the kernel says that it delivered. */
CASE(destroying_a_queue_discards_unread_events)
{
    struct endpoint *e = connected_with_channel();
    struct ibv_cq *cq = e->cq;
    struct ibv_comp_channel *channel = cq->channel;
    for (int round = 0; round < 2; round++) {
        arm(e, false);
        send_one(e, 0);
        AWAIT(readable(channel->fd));
        if (round == 0)
            take_event(e);
        expect_success(e);
    }
    barrier();
    free_endpoint(e);
    CHECK_EQ(ibv_destroy_cq(cq), 0);
    CHECK(!readable(channel->fd));
    CHECK_EQ(ibv_destroy_comp_channel(channel), 0);
}

/* The parent writes past the end of the child's region. */
static struct endpoint *after_access_error(void)
{
    struct endpoint *e = connected();
    struct region region = shared(new_region(KIB));
    if (parent)
        complete(e, IBV_WC_REM_ACCESS_ERR, WRITE, .local = whole(&region),
                 .remote = remote(&region, 1));
    return e;
}

CASE(responder_hears_of_an_access_error)
{
    struct endpoint *e = after_access_error();
    if (!parent)
        expect_event(IBV_EVENT_QP_ACCESS_ERR, e->qp);
    CHECK_EQ(state_of(e), IBV_QPS_ERR);
    barrier();
    free_endpoint(e);
}

CASE(destroying_a_queue_pair_discards_unread_events)
{
    struct endpoint *e = after_access_error();
    if (!parent)
        AWAIT(readable(default_pd->context->async_fd));
    barrier();
    free_endpoint(e);
    CHECK(!readable(default_pd->context->async_fd));
}

SOLO_CASE(completion_queue_overrun)
{
    struct ibv_cq *cq = ibv_create_cq(default_pd->context, 3, NULL, NULL, 0);
    CHECK(cq);
    struct endpoint *e = new_endpoint(.cq = cq);
    connect_locally(e, new_endpoint());
    for (int i = 0; i < 4 * (cq->cqe + 1); i++)
        post(e, WRITE, .id = i);
    expect_event(IBV_EVENT_CQ_ERR, cq);
    free_endpoint(e);
    CHECK_EQ(ibv_destroy_cq(cq), 0);
}
