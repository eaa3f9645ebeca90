/* Dynamically connected transport. The parent has the initiators, and the child the targets. */
#include "offloads.h"

CASE(dc_moves_every_size)
{
    static const enum ibv_wr_opcode ops[] = {SEND, WRITE, READ};
    static const size_t lengths[] = {0, 1, 17, 4097, 64 * KIB + 1, 3 * MIB + 5};
    struct endpoint *e = connect_dynamically(OPTIONS());
    struct region region = shared(new_region(4 * MIB));
    for (size_t i = 0; i < COUNT(ops) * COUNT(lengths); i++) {
        size_t length = lengths[i / COUNT(ops)];
        note("opcode %d, %zu bytes", ops[i % COUNT(ops)], length);
        blank(region.bytes, region.length);
        if (is_source(ops[i % COUNT(ops)]))
            fill(region.bytes, length, i);
        move_piece(e, ops[i % COUNT(ops)], local(&region, 0, length), remote(&region, 0));
        CHECK_FILLED(region.bytes, length, i);
        CHECK_BLANK(region.bytes + length, 64);
    }
    struct ibv_qp_attr attr;
    int mask = IBV_QP_STATE | IBV_QP_ACCESS_FLAGS;
    CHECK_EQ(ibv_query_qp(e->qp, &attr, mask, &(struct ibv_qp_init_attr){0}), 0);
    CHECK_EQ(attr.qp_state, parent ? IBV_QPS_RTS : IBV_QPS_RTR);
    if (!parent) {
        CHECK_EQ(attr.qp_access_flags, REMOTE_ACCESS);
        CHECK_EQ(ibv_destroy_srq(e->options.srq), EBUSY);
    }
    struct ibv_srq *srq = e->options.srq;
    free_endpoint(e);
    CHECK(parent || ibv_destroy_srq(srq) == 0);
}

/* Two targets of the child's and one of the parent's own take turns, within one doorbell. */
CASE(one_initiator_reaches_many_targets)
{
    enum { TARGETS = 3, MESSAGES = 30, LENGTH = 70000 };
    struct endpoint *targets[TARGETS] = {new_target(), new_target(), new_target()};
    struct address addresses[] = {targets[0]->address, targets[1]->address};
    struct region source = new_region(MESSAGES * LENGTH), sink = new_region(MESSAGES * LENGTH);
    for (size_t i = 0; i < MESSAGES; i++) {
        fill(source.bytes + i * LENGTH, LENGTH, i);
        post_receive(targets[i % TARGETS], i, local(&sink, i * LENGTH, LENGTH));
    }
    swap(&addresses);
    if (parent) {
        struct endpoint *e = new_initiator();
        struct destination ways[] = {way_to(addresses[0]), way_to(addresses[1]), way_to(targets[2]->address)};
        struct request requests[MESSAGES];
        for (size_t i = 0; i < MESSAGES; i++)
            requests[i] = REQUEST(SEND, .local = local(&source, i * LENGTH, LENGTH), .id = i,
                                  .to = ways[i % TARGETS]);
        post_batch(e, requests, MESSAGES);
        for (size_t i = 0; i < MESSAGES; i++)
            CHECK_EQ(expect_success(e).wr_id, i);
    }
    barrier();
    for (size_t i = 0; i < MESSAGES; i++) {
        if (parent == (i % TARGETS == 2)) {
            CHECK_EQ(expect_success(targets[i % TARGETS]).wr_id, i);
            CHECK_FILLED(sink.bytes + i * LENGTH, LENGTH, i);
        } else {
            CHECK_BLANK(sink.bytes + i * LENGTH, LENGTH);
        }
    }
}

/* Their packets mingle, and the receives come too late for the first try. */
CASE(many_initiators_share_a_target)
{
    enum { SENDERS = 4, EACH = 6, LENGTH = 600000 };
    struct endpoint *e = connect_dynamically(OPTIONS());
    struct region region = new_region(SENDERS * EACH * LENGTH);
    if (parent) {
        struct endpoint *senders[SENDERS];
        for (size_t i = 0; i < SENDERS * EACH; i++) {
            senders[i % SENDERS] = i < SENDERS ? new_initiator() : senders[i % SENDERS];
            fill(region.bytes + i * LENGTH, LENGTH, i);
            post(senders[i % SENDERS], IBV_WR_SEND_WITH_IMM, .immediate = i, .to = e->usual_way,
                 .local = local(&region, i * LENGTH, LENGTH));
        }
        expect_nothing(senders[0]);
        barrier();
        for (size_t i = 0; i < SENDERS * EACH; i++)
            expect_success(senders[i % SENDERS]);
        return;
    }
    barrier();
    for (size_t i = 0; i < SENDERS * EACH; i++)
        post_receive(e, i, local(&region, i * LENGTH, LENGTH));
    size_t arrived[SENDERS] = {0};
    for (size_t i = 0; i < SENDERS * EACH; i++) {
        struct ibv_wc wc = expect_success(e);
        size_t message = be32toh(wc.imm_data);
        CHECK_EQ(message / SENDERS, arrived[message % SENDERS]++);
        CHECK_FILLED(region.bytes + wc.wr_id * LENGTH, LENGTH, message);
    }
}

CASE(refusals_fail_the_initiator_alone)
{
    struct endpoint *e = connect_dynamically(OPTIONS());
    struct region region = shared(new_region(PAGE));
    if (parent) {
        fill(region.bytes, PAGE, 1);
        struct destination wrong_key = e->usual_way, no_target = e->usual_way;
        wrong_key.key ^= 1ull << 40;
        no_target.qpn = new_endpoint()->qp->qp_num;
        struct { struct destination to; size_t offset; enum ibv_wc_status status; } tries[] = {
            {wrong_key, 0, IBV_WC_REM_ACCESS_ERR},
            {e->usual_way, 1, IBV_WC_REM_ACCESS_ERR},
            {no_target, 0, IBV_WC_RETRY_EXC_ERR},
        };
        for (size_t i = 0; i < COUNT(tries); i++) {
            struct endpoint *doomed = new_initiator(IMPATIENT);
            struct request requests[] = {
                REQUEST(WRITE, .to = e->usual_way),
                REQUEST(WRITE, .local = whole(&region), .remote = remote(&region, tries[i].offset), .to = tries[i].to),
                REQUEST(WRITE, .local = whole(&region), .remote = remote(&region, 0), .to = e->usual_way),
            };
            post_batch(doomed, requests, COUNT(requests));
            expect_success(doomed);
            expect(doomed, tries[i].status);
            expect(doomed, IBV_WC_WR_FLUSH_ERR);
            CHECK_EQ(state_of(doomed), IBV_QPS_ERR);
        }
    } else {
        post_receive(e, 7, local(&region, 0, 8));
    }
    barrier();
    if (parent) {
        struct endpoint *doomed = new_initiator();
        complete(doomed, IBV_WC_REM_INV_REQ_ERR, SEND, .local = whole(&region), .to = e->usual_way);
    } else {
        CHECK_EQ(expect(e, IBV_WC_LOC_LEN_ERR).wr_id, 7);
        CHECK_BLANK(region.bytes, PAGE);
    }
    check_connection(e);
}

CASE(destroyed_target_takes_nothing)
{
    struct endpoint *e = connect_dynamically(OPTIONS(IMPATIENT));
    struct region region = shared(new_region(PAGE));
    move_piece(e, WRITE, whole(&region), remote(&region, 0));
    if (!parent)
        free_endpoint(e);
    barrier();
    if (parent) {
        fill(region.bytes, PAGE, 1);
        complete(e, IBV_WC_RETRY_EXC_ERR, WRITE, .local = whole(&region), .remote = remote(&region, 0));
    }
    barrier();
    if (!parent)
        CHECK_BLANK(region.bytes, PAGE);
}
