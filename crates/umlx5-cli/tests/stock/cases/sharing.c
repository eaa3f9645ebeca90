/* Shared receive queues, and XRC. */
#include "verbs.h"

#include <fcntl.h>
#include <unistd.h>

#define LENGTH (300 * KIB)

static struct ibv_srq *new_srq(unsigned depth)
{
    struct ibv_srq_init_attr attr = {.attr = {.max_wr = depth, .max_sge = 1}};
    struct ibv_srq *srq = ibv_create_srq(default_pd, &attr);
    CHECK(srq);
    return srq;
}

static void post_shared(struct ibv_srq *srq, uint64_t id, struct ibv_sge buffer)
{
    struct ibv_recv_wr wr = {.wr_id = id, .sg_list = &buffer, .num_sge = 1}, *refused;
    CHECK_EQ(ibv_post_srq_recv(srq, &wr, &refused), 0);
}

/* Long messages of several queue pairs arrive interleaved, and the ring goes round many times. */
CASE(queue_pairs_share_receives)
{
    enum { PAIRS = 6, ROUNDS = 20 };
    struct ibv_srq *srq = new_srq(PAIRS);
    struct endpoint *pairs[PAIRS];
    for (int i = 0; i < PAIRS; i++)
        pairs[i] = connected(.srq = srq, .cq = i ? pairs[0]->cq : NULL);
    struct region region = new_region(PAIRS * LENGTH);
    for (int round = 0; round < ROUNDS; round++) {
        for (int i = 0; i < PAIRS; i++) {
            struct ibv_sge slot = local(&region, i * LENGTH, LENGTH - (parent ? i : 0));
            if (parent) {
                fill(region.bytes + i * LENGTH, slot.length, round * PAIRS + i);
                post(pairs[i], SEND, .local = slot);
            } else {
                post_shared(srq, i, slot);
            }
        }
        for (int done = 0; done < PAIRS; done++) {
            struct ibv_wc wc = expect_success(pairs[0]);
            if (parent)
                continue;
            size_t sender = LENGTH - wc.byte_len;
            CHECK_EQ(wc.qp_num, pairs[sender]->qp->qp_num);
            CHECK_FILLED(region.bytes + wc.wr_id * LENGTH, wc.byte_len, round * PAIRS + sender);
        }
    }
    barrier();
    CHECK_EQ(ibv_destroy_srq(srq), EBUSY);
}

SOLO_CASE(shared_queue_reports_its_limit_and_a_last_wqe)
{
    struct ibv_srq *srq = new_srq(7);
    struct endpoint *sender = new_endpoint(), *receiver = new_endpoint(.srq = srq);
    connect_locally(sender, receiver);
    struct region region = new_region(PAGE);
    for (int i = 0; i < 5; i++)
        post_shared(srq, i, whole(&region));
    struct ibv_srq_attr attr = {.srq_limit = 1 << 20};
    CHECK_EQ(ibv_modify_srq(srq, &attr, IBV_SRQ_LIMIT), EINVAL);
    attr.srq_limit = 3;
    CHECK_EQ(ibv_modify_srq(srq, &attr, IBV_SRQ_LIMIT), 0);
    for (int left = 4; left; left--) {
        note("%d left", left);
        perform(sender, SEND);
        CHECK_EQ(expect_success(receiver).wr_id, 4 - left);
        if (left == 2)
            expect_event(IBV_EVENT_SRQ_LIMIT_REACHED, srq);
        CHECK(!readable(default_pd->context->async_fd));
        CHECK_EQ(ibv_query_srq(srq, &attr), 0);
        CHECK_EQ(attr.srq_limit, left > 2 ? 3 : 0);
    }
    /* What it has not claimed stays for the others. */
    move_to(receiver, IBV_QPS_ERR);
    expect_event(IBV_EVENT_QP_LAST_WQE_REACHED, receiver->qp);
    expect_nothing(receiver);
    free_endpoint(receiver);
    CHECK_EQ(ibv_destroy_srq(srq), 0);
}

static struct ibv_xrcd *try_domain(const char *path, int flags)
{
    struct ibv_xrcd_init_attr attr = {
        .comp_mask = IBV_XRCD_INIT_ATTR_FD | IBV_XRCD_INIT_ATTR_OFLAGS,
        .fd = path ? open(path, O_RDONLY | O_CREAT, 0600) : -1,
        .oflags = flags,
    };
    return ibv_open_xrcd(default_pd->context, &attr);
}

static struct ibv_srq *new_xrc_queue(struct ibv_xrcd *xrcd, struct ibv_cq *cq, uint32_t *number)
{
    struct ibv_srq_init_attr_ex attr = {
        .attr = {.max_wr = 16, .max_sge = 1},
        .comp_mask = IBV_SRQ_INIT_ATTR_TYPE | IBV_SRQ_INIT_ATTR_PD | IBV_SRQ_INIT_ATTR_XRCD |
                     IBV_SRQ_INIT_ATTR_CQ,
        .srq_type = IBV_SRQT_XRC, .pd = default_pd, .xrcd = xrcd, .cq = cq,
    };
    struct ibv_srq *srq = ibv_create_srq_ex(default_pd->context, &attr);
    CHECK(srq);
    CHECK_EQ(ibv_get_srq_num(srq, number), 0);
    return srq;
}

/* The parent has the initiator and the target, and each process has a queue in the domain. */
CASE(one_xrc_connection_reaches_every_process_of_a_domain)
{
    struct ibv_xrcd *xrcd = try_domain("domain", O_CREAT);
    CHECK(xrcd);
    struct endpoint *inbox = new_endpoint(), *initiator = NULL;
    uint32_t numbers[2];
    struct ibv_srq *srq = new_xrc_queue(xrcd, inbox->cq, &numbers[0]);
    numbers[1] = numbers[0];
    swap(&numbers[1]);
    struct region region = shared(new_region(9 * LENGTH));
    if (parent) {
        initiator = new_endpoint(.type = IBV_QPT_XRC_SEND);
        connect_locally(initiator, new_endpoint(.type = IBV_QPT_XRC_RECV, .xrcd = xrcd));
        fill(region.bytes + 8 * LENGTH, LENGTH, 3);
        /* No receive is posted yet, so the first messages have to be sent again. */
        for (int i = 0; i < 8; i++)
            post(initiator, SEND, .local = local(&region, 8 * LENGTH, LENGTH - i), .id = i,
                 .srq = numbers[i / 2 % 2]);
        post(initiator, WRITE, .local = local(&region, 8 * LENGTH, LENGTH), .id = 8,
             .remote = remote(&region, 8 * LENGTH), .srq = numbers[1]);
    }
    barrier();
    linger();
    for (int i = 0; i < 4; i++)
        post_shared(srq, i, local(&region, i * LENGTH, LENGTH));
    for (int i = 0; i < 4; i++) {
        struct ibv_wc wc = expect_success(inbox);
        CHECK_EQ(wc.byte_len, LENGTH - (i / 2 * 4 + i % 2 + (parent ? 0 : 2)));
        CHECK_FILLED(region.bytes + wc.wr_id * LENGTH, wc.byte_len, 3);
    }
    for (int i = 0; parent && i <= 8; i++)
        CHECK_EQ(expect_success(initiator).wr_id, i);
    barrier();
    CHECK_FILLED(region.bytes + 8 * LENGTH, LENGTH, 3);
}

SOLO_CASE(xrc_keeps_domains_apart)
{
    CHECK_REFUSED(try_domain("domain", 0), EAGAIN);
    struct ibv_xrcd *named = try_domain("domain", O_CREAT | O_EXCL), *other = try_domain(NULL, O_CREAT);
    CHECK(named && other);
    CHECK_REFUSED(try_domain("domain", O_CREAT | O_EXCL), EINVAL);
    struct endpoint *initiator = new_endpoint(.type = IBV_QPT_XRC_SEND);
    struct endpoint *target = new_endpoint(.type = IBV_QPT_XRC_RECV, .xrcd = named);
    connect_locally(initiator, target);
    CHECK_EQ(ibv_close_xrcd(named), EBUSY);

    /* A second handle keeps the target alive. */
    struct ibv_qp_open_attr attr = {
        .comp_mask = IBV_QP_OPEN_ATTR_NUM | IBV_QP_OPEN_ATTR_XRCD | IBV_QP_OPEN_ATTR_TYPE,
        .qp_num = target->qp->qp_num, .xrcd = other, .qp_type = IBV_QPT_XRC_RECV,
    };
    CHECK_REFUSED(ibv_open_qp(default_pd->context, &attr), EINVAL);
    attr.xrcd = named;
    struct ibv_qp *opened = ibv_open_qp(default_pd->context, &attr);
    CHECK(opened);
    CHECK_EQ(ibv_destroy_qp(target->qp), 0);

    uint32_t inside, outside;
    struct region region = new_region(PAGE);
    post_shared(new_xrc_queue(named, target->cq, &inside), 1, whole(&region));
    post_shared(new_xrc_queue(other, target->cq, &outside), 2, whole(&region));
    perform(initiator, SEND, .srq = inside);
    CHECK_EQ(expect_success(target).wr_id, 1);
    complete(initiator, IBV_WC_REM_INV_REQ_ERR, SEND, .srq = outside);
    expect_event(IBV_EVENT_QP_REQ_ERR, opened);
    expect_nothing(target);
}
