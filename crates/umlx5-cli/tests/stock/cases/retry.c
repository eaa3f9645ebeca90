/* A peer that is not ready, or not there: retries, flushes, and starting again. */
#include "verbs.h"

/* Later requests wait behind the one that found no receive. */
static void recover_from_rnr(enum ibv_wr_opcode op)
{
    struct endpoint *e = connected();
    struct region first = shared(new_region(100 * KIB)), later = shared(new_region(KIB));
    if (parent) {
        fill(first.bytes, first.length, 1);
        fill(later.bytes, later.length, 2);
        post(e, op, .local = whole(&first), .remote = remote(&first, 0), .id = 1);
        post(e, WRITE, .local = whole(&later), .remote = remote(&later, 0), .id = 2);
    }
    expect_nothing(e);
    barrier();
    if (!parent) {
        CHECK_BLANK(later.bytes, later.length);
        post_receive(e, 1, whole(&first));
        post_receive(e, 2, whole(&first));
    }
    CHECK_EQ(expect_success(e).wr_id, 1);
    if (parent)
        CHECK_EQ(expect_success(e).wr_id, 2);
    barrier();
    expect_nothing(e);
    CHECK_FILLED(first.bytes, first.length, 1);
    CHECK_FILLED(later.bytes, later.length, 2);
}

CASE(send_waits_for_a_receive)
{
    recover_from_rnr(SEND);
}

CASE(write_with_immediate_waits_for_a_receive)
{
    recover_from_rnr(IBV_WR_RDMA_WRITE_WITH_IMM);
}

CASE(receiver_never_ready)
{
    for (uint8_t retries = 0; retries <= 6; retries += 3) {
        note("%d retries", retries);
        struct endpoint *e = connected(.rnr_retry = retries);
        if (parent)
            complete(e, IBV_WC_RNR_RETRY_EXC_ERR, SEND);
        barrier();
        CHECK_EQ(state_of(e), parent ? IBV_QPS_ERR : IBV_QPS_RTS);
    }
}

static const enum ibv_wr_opcode ops[] = {SEND, WRITE, READ};

CASE(peer_becomes_ready_late)
{
    for (size_t i = 0; i < COUNT(ops); i++) {
        note("opcode %d", ops[i]);
        struct endpoint *e = new_endpoint(.timeout = 16);
        struct region region = new_region(10 * KIB);
        if (is_source(ops[i]))
            fill(region.bytes, region.length, 1);
        meet_peer(e);
        bring_up_to(e, parent ? IBV_QPS_RTS : IBV_QPS_INIT);
        region = shared(region);
        if (parent)
            post(e, ops[i], .local = whole(&region), .remote = remote(&region, 0));
        else
            post_receive(e, 0, whole(&region));
        expect_nothing(e);
        barrier();
        if (!parent)
            move_to(e, IBV_QPS_RTR);
        if (parent || ops[i] == SEND)
            expect_success(e);
        barrier();
        CHECK_FILLED(region.bytes, region.length, 1);
    }
}

/* `spoil` runs on both sides, and must leave the parent's endpoint ready to send. */
static void exceed_retries(void (*spoil)(struct endpoint *))
{
    for (size_t i = 0; i < COUNT(ops); i++) {
        note("opcode %d", ops[i]);
        struct endpoint *e = new_endpoint(IMPATIENT);
        struct region region = new_region(KIB);
        if (is_source(ops[i]))
            fill(region.bytes, region.length, 1);
        meet_peer(e);
        move_to(e, IBV_QPS_INIT);
        if (!parent)
            post_receive(e, 0, whole(&region));
        spoil(e);
        region = shared(region);
        if (parent) {
            complete(e, IBV_WC_RETRY_EXC_ERR, ops[i], .local = whole(&region),
                     .remote = remote(&region, 0));
            CHECK_EQ(state_of(e), IBV_QPS_ERR);
        }
        barrier();
        if (!is_source(ops[i]))
            CHECK_BLANK(region.bytes, region.length);
    }
}

static void finish_connecting(struct endpoint *e)
{
    move_to(e, IBV_QPS_RTR);
    move_to(e, IBV_QPS_RTS);
}

static void use_wrong_number(struct endpoint *e)
{
    if (parent)
        e->peer.qpn ^= 0x800000;
    finish_connecting(e);
}

static void use_wrong_lid(struct endpoint *e)
{
    if (parent)
        e->peer.lid += 0x100;
    finish_connecting(e);
}

/* The parent is ahead: were it behind, its requests would be acknowledged as duplicates. */
static void expect_earlier_sequence_number(struct endpoint *e)
{
    if (!parent)
        e->peer.psn -= 1000;
    finish_connecting(e);
}

static void leave_child_unready(struct endpoint *e)
{
    if (parent)
        finish_connecting(e);
}

static void put_child_in_error(struct endpoint *e)
{
    finish_connecting(e);
    if (!parent)
        move_to(e, IBV_QPS_ERR);
}

static void destroy_child(struct endpoint *e)
{
    finish_connecting(e);
    if (!parent)
        free_endpoint(e);
}

CASE(wrong_queue_pair_number)
{
    exceed_retries(use_wrong_number);
}

CASE(wrong_lid)
{
    exceed_retries(use_wrong_lid);
}

CASE(wrong_sequence_number)
{
    exceed_retries(expect_earlier_sequence_number);
}

CASE(peer_never_ready)
{
    exceed_retries(leave_child_unready);
}

CASE(peer_in_error)
{
    exceed_retries(put_child_in_error);
}

CASE(peer_destroyed)
{
    exceed_retries(destroy_child);
}

static void expect_flushed(struct endpoint *e, uint64_t first, uint64_t last)
{
    for (uint64_t id = first; id <= last; id++) {
        struct ibv_wc wc = expect(e, IBV_WC_WR_FLUSH_ERR);
        CHECK_EQ(wc.wr_id, id);
        CHECK_EQ(wc.qp_num, e->qp->qp_num);
    }
}

/* Of five writes the third is refused. Failures are reported even when unsignalled. */
static void fail_in_the_middle(struct endpoint *e)
{
    struct region region = shared(new_region(5 * KIB));
    if (parent) {
        struct request writes[5];
        fill(region.bytes, region.length, 1);
        for (size_t i = 0; i < COUNT(writes); i++)
            writes[i] = REQUEST(WRITE, .local = local(&region, i * KIB, KIB), .id = i,
                                .remote = remote(&region, i * KIB), .unsignalled = i != 1);
        writes[2].remote = remote(&region, region.length);
        post_batch(e, writes, COUNT(writes));
        CHECK_EQ(expect_success(e).wr_id, 1);
        CHECK_EQ(expect(e, IBV_WC_REM_ACCESS_ERR).wr_id, 2);
        expect_flushed(e, 3, 4);

        post(e, WRITE, .local = whole(&region), .remote = remote(&region, 0), .id = 5);
        expect_flushed(e, 5, 5);
    } else {
        post_receive(e, 1, whole(&region));
        post_receive(e, 2, whole(&region));
        expect_flushed(e, 1, 2);
    }
    barrier();
    expect_nothing(e);
    CHECK_FILLED(region.bytes, 2 * KIB, 1);
    if (!parent)
        CHECK_BLANK(region.bytes + 2 * KIB, 3 * KIB);
}

CASE(error_flushes_what_follows)
{
    fail_in_the_middle(connected());
}

CASE(error_flushes_extended_calls)
{
    fail_in_the_middle(connected(.extended = true));
}

SOLO_CASE(error_state_flushes_sends)
{
    struct endpoint *e = new_endpoint();
    /* The other end posts no receive, so the sends stay queued. */
    connect_locally(e, new_endpoint());
    for (int id = 1; id <= 8; id++)
        post(e, SEND, .id = id, .unsignalled = id % 2);
    move_to(e, IBV_QPS_ERR);
    expect_flushed(e, 1, 8);
    post(e, SEND, .id = 9, .unsignalled = true);
    expect_flushed(e, 9, 9);
    expect_nothing(e);
}

SOLO_CASE(error_state_flushes_receives)
{
    struct endpoint *e = new_endpoint();
    move_to(e, IBV_QPS_INIT);
    for (int id = 1; id <= 8; id++)
        post_receive(e, id, (struct ibv_sge){0});
    move_to(e, IBV_QPS_ERR);
    expect_flushed(e, 1, 8);
    post_receive(e, 9, (struct ibv_sge){0});
    expect_flushed(e, 9, 9);
    expect_nothing(e);
}

static void reconnect(struct endpoint *e)
{
    barrier();
    move_to(e, IBV_QPS_RESET);
    barrier();
    e->address.psn /= 3;
    connect_to_peer(e);
}

CASE(reset_and_reuse_after_an_error)
{
    for (int extended = 0; extended < 2; extended++) {
        struct endpoint *e = connected(.extended = extended);
        for (int round = 0; round < 2; round++) {
            note("extended %d, round %d", extended, round);
            fail_in_the_middle(e);
            reconnect(e);
            check_connection(e);
        }
    }
}

CASE(reset_forgets_queued_requests)
{
    struct endpoint *e = connected();
    struct region stale = new_region(KIB);
    check_connection(e);
    /* Both stay queued, because the child posts no receive and sends nothing. */
    if (parent) {
        post_receive(e, 0, whole(&stale));
        post(e, SEND, .local = whole(&stale));
    }
    reconnect(e);
    check_connection(e);

    if (parent)
        post_receive(e, 1, (struct ibv_sge){0});
    else
        post(e, SEND, .id = 1);
    CHECK_EQ(expect_success(e).wr_id, 1);
    expect_nothing(e);
}
