/* Draining a send queue, and resizing, moderating and timestamping completion queues. */
#include "verbs.h"

#include <time.h>

static void change(struct endpoint *e, struct ibv_qp_attr attr, int mask)
{
    CHECK_EQ(ibv_modify_qp(e->qp, &attr, IBV_QP_STATE | mask), 0);
}

static bool is_draining(struct endpoint *e)
{
    struct ibv_qp_attr attr;
    CHECK_EQ(ibv_query_qp(e->qp, &attr, IBV_QP_STATE, &(struct ibv_qp_init_attr){0}), 0);
    CHECK_EQ(attr.qp_state, IBV_QPS_SQD);
    return attr.sq_draining;
}

CASE(send_queue_drains_and_resumes)
{
    struct endpoint *e = connected();
    struct region region = new_region(PAGE);
    for (int i = 0; !parent && i < 2; i++)
        post_receive(e, i, whole(&region));
    barrier();
    if (parent) {
        stop_peer();
        post(e, SEND, .id = 1);
        change(e, (struct ibv_qp_attr){.qp_state = IBV_QPS_SQD, .en_sqd_async_notify = 1},
               IBV_QP_EN_SQD_ASYNC_NOTIFY);
        post(e, SEND, .id = 2);
        CHECK(is_draining(e) && !readable(default_pd->context->async_fd));
        continue_peer();
        expect_event(IBV_EVENT_SQ_DRAINED, e->qp);
        CHECK_EQ(expect_success(e).wr_id, 1);
        expect_nothing(e);
        CHECK(!is_draining(e));
        change(e, (struct ibv_qp_attr){.qp_state = IBV_QPS_SQD, .retry_cnt = 3}, IBV_QP_RETRY_CNT);
        change(e, (struct ibv_qp_attr){.qp_state = IBV_QPS_RTS}, 0);
        CHECK_EQ(expect_success(e).wr_id, 2);
        struct ibv_qp_attr attr;
        CHECK_EQ(ibv_query_qp(e->qp, &attr, IBV_QP_RETRY_CNT, &(struct ibv_qp_init_attr){0}), 0);
        CHECK_EQ(attr.retry_cnt, 3);
    }
    barrier();
}

static struct endpoint *looped_on(struct ibv_cq *cq)
{
    CHECK(cq);
    struct endpoint *e = new_endpoint(.cq = cq);
    connect_locally(e, e);
    return e;
}

SOLO_CASE(resizing_keeps_completions_in_order)
{
    struct endpoint *e = looped_on(ibv_create_cq(default_pd->context, 15, NULL, NULL, 0));
    uint64_t posted = 0, seen = 0;
    int sizes[] = {100, 7, 63, 31, 200, 7};
    for (size_t round = 0; round < 5 * COUNT(sizes); round++) {
        note("round %zu", round);
        while (posted < seen + 6)
            post(e, WRITE, .id = posted++);
        linger();
        CHECK_EQ(ibv_resize_cq(e->cq, 2), EINVAL);
        CHECK_EQ(ibv_resize_cq(e->cq, sizes[round % COUNT(sizes)]), 0);
        CHECK_EQ(e->cq->cqe | sizes[round % COUNT(sizes)], e->cq->cqe);
        for (int i = 0; i < 5; i++)
            CHECK_EQ(expect_success(e).wr_id, seen++);
    }
}

static double seconds_to_event(struct endpoint *e, int completions)
{
    CHECK_EQ(ibv_req_notify_cq(e->cq, 0), 0);
    double start = now();
    for (int i = 0; i < completions; i++)
        perform(e, WRITE);
    CHECK_EQ(ibv_get_cq_event(e->cq->channel, &(struct ibv_cq *){0}, &(void *){0}), 0);
    ibv_ack_cq_events(e->cq, 1);
    return now() - start;
}

SOLO_CASE(moderation_waits_for_a_count_or_a_period)
{
    enum { PERIOD_MICROSECONDS = 4000 };
    struct ibv_comp_channel *channel = ibv_create_comp_channel(default_pd->context);
    struct endpoint *e = looped_on(ibv_create_cq(default_pd->context, 63, NULL, channel, 0));
    struct ibv_modify_cq_attr attr = {IBV_CQ_ATTR_MODERATE, {5, 5000}};
    CHECK_EQ(ibv_modify_cq(e->cq, &attr), EINVAL);
    attr.moderate.cq_period = PERIOD_MICROSECONDS;
    CHECK_EQ(ibv_modify_cq(e->cq, &attr), 0);
    CHECK(seconds_to_event(e, 4) >= PERIOD_MICROSECONDS / 1e6);
    /* A busy machine may hold an event up, but only the count can bring one early. */
    AWAIT(seconds_to_event(e, 5) < PERIOD_MICROSECONDS / 1e6);
}

static uint64_t time_of_day(void)
{
    struct timespec time;
    clock_gettime(CLOCK_REALTIME, &time);
    return time.tv_sec * 1000000000ull + time.tv_nsec;
}

SOLO_CASE(timestamps_tell_when_a_completion_was_written)
{
    /* The two clocks are read one after the other, once. */
    enum { SKEW = 100 * 1000 * 1000 };
    struct ibv_cq_init_attr_ex attr = {.cqe = 8, .wc_flags = IBV_WC_EX_WITH_COMPLETION_TIMESTAMP |
                                                             IBV_WC_EX_WITH_COMPLETION_TIMESTAMP_WALLCLOCK};
    struct ibv_cq_ex *cq = ibv_create_cq_ex(default_pd->context, &attr);
    struct endpoint *e = looped_on(ibv_cq_ex_to_cq(cq));
    for (uint64_t i = 0, last = 0; i < 3; i++) {
        uint64_t before = time_of_day();
        post(e, WRITE);
        AWAIT(!ibv_start_poll(cq, &(struct ibv_poll_cq_attr){0}));
        uint64_t cycles = ibv_wc_read_completion_ts(cq), wall = ibv_wc_read_completion_wallclock_ns(cq);
        ibv_end_poll(cq);
        CHECK(cycles > last && wall + SKEW > before && wall < time_of_day() + SKEW);
        last = cycles;
    }
}

CASE(atomics_from_both_sides_add_up)
{
    enum { ROUNDS = 500 };
    struct endpoint *e = connected(.access = IBV_ACCESS_REMOTE_ATOMIC);
    uint64_t *words = calloc(2, sizeof *words);
    struct region region =
        shared(region_over(default_pd, words, 16, IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_ATOMIC));
    struct ibv_sge result = local(&region, 8, 8), counter = remote(&region, 0);
    struct ibv_send_wr *refused, wr = {.sg_list = &result, .num_sge = 1, .send_flags = IBV_SEND_SIGNALED};
    for (uint64_t i = 0; i < ROUNDS; i++) {
        wr.opcode = i % 2 ? IBV_WR_ATOMIC_CMP_AND_SWP : IBV_WR_ATOMIC_FETCH_AND_ADD;
        wr.wr.atomic = (typeof(wr.wr.atomic)){counter.addr, i % 2 ? i : 1, i + 1, counter.lkey};
        CHECK_EQ(ibv_post_send(e->qp, &wr, &refused), 0);
        expect_success(e);
        CHECK_EQ(words[1], i);
    }
    barrier();
    CHECK_EQ(words[0], ROUNDS);
    wr.wr.atomic.remote_addr += 4;
    if (parent) {
        CHECK_EQ(ibv_post_send(e->qp, &wr, &refused), 0);
        expect(e, IBV_WC_REM_INV_REQ_ERR);
    }
    barrier();
}
