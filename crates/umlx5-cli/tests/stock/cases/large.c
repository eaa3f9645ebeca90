/* Streams of large messages, long enough for the card to try each of its ways of moving them. */
#include "verbs.h"

#include <sys/prctl.h>

#define MESSAGES 48
#define SLOT (5 * MIB / 2)
/* The card first splits messages between both processes after 14 MiB. */
#define WELL_UNDER_WAY (18 * MIB)

struct large {
    struct endpoint *e;
    struct region region;
    enum ibv_wr_opcode op;
    size_t lengths[MESSAGES];
    unsigned done;
};

static bool is_received(enum ibv_wr_opcode op)
{
    return op == SEND || op == IBV_WR_RDMA_WRITE_WITH_IMM;
}

/* Posts every message behind one doorbell. Each has a slot of its own, and fills only part of it. */
static struct large begin(enum ibv_wr_opcode op)
{
    struct large s = {connected(), new_region(MESSAGES * SLOT), op, {0}, 0};
    struct request requests[MESSAGES];
    uint64_t random = test_seed();
    for (size_t i = 0; i < MESSAGES; i++) {
        s.lengths[i] = 100 * KIB + random_below(&random, i % 4 ? MIB : SLOT - 101 * KIB);
        if (is_source(op))
            fill(s.region.bytes + i * SLOT, s.lengths[i], i);
        if (!parent && is_received(op))
            post_receive(s.e, i, local(&s.region, i * SLOT, SLOT));
    }
    s.region = shared(s.region);
    for (size_t i = 0; i < MESSAGES; i++)
        requests[i] = REQUEST(op, .local = local(&s.region, i * SLOT, s.lengths[i]), .id = i,
                              .remote = remote(&s.region, i * SLOT));
    if (parent)
        post_batch(s.e, requests, MESSAGES);
    return s;
}

static void check_message(const struct large *s, size_t i)
{
    note("message %zu of %zu bytes", i, s->lengths[i]);
    CHECK_FILLED(s->region.bytes + i * SLOT, s->lengths[i], i);
    CHECK_BLANK(s->region.bytes + i * SLOT + s->lengths[i], SLOT - s->lengths[i]);
}

static void complete_up_to(struct large *s, size_t bytes)
{
    for (size_t moved = 0; s->done < MESSAGES && moved < bytes; moved += s->lengths[s->done++]) {
        struct ibv_wc wc = expect_success(s->e);
        CHECK_EQ(wc.wr_id, s->done);
        if (!parent)
            CHECK_EQ(wc.byte_len, s->lengths[s->done]);
    }
}

static void finish(struct large *s)
{
    if (parent || is_received(s->op))
        complete_up_to(s, SIZE_MAX);
    barrier();
    for (size_t i = 0; i < MESSAGES; i++)
        check_message(s, i);
}

#define STREAM_CASES(name, op)                                                                     \
    CASE(large_##name)                                                                             \
    {                                                                                              \
        struct large s = begin(op);                                                                \
        finish(&s);                                                                                \
    }                                                                                              \
    /* As under Yama, where one side may reach the other but not the reverse. */                   \
    CASE(large_##name##_from_a_closed_process)                                                     \
    {                                                                                              \
        CHECK_EQ(prctl(PR_SET_DUMPABLE, !parent), 0);                                              \
        struct large s = begin(op);                                                                \
        finish(&s);                                                                                \
    }

STREAM_CASES(writes, WRITE)
STREAM_CASES(writes_with_immediate_data, IBV_WR_RDMA_WRITE_WITH_IMM)
STREAM_CASES(reads, READ)
STREAM_CASES(sends, SEND)

/* The peer must not finish a copy, from or to the requester, that it had begun before the stop. */
static void stop_in_mid_stream(enum ibv_wr_opcode op)
{
    struct large s = begin(op);
    if (parent) {
        complete_up_to(&s, WELL_UNDER_WAY);
        stop_peer();
        complete_up_to(&s, SIZE_MAX);
        for (size_t i = 0; i < MESSAGES; i++)
            check_message(&s, i);
        blank(s.region.bytes, s.region.length);
        continue_peer();
    }
    barrier();
    linger();
    if (parent)
        CHECK_BLANK(s.region.bytes, s.region.length);
    for (size_t i = 0; !parent && i < MESSAGES; i++)
        check_message(&s, i);
}

CASE(large_writes_to_a_target_that_stops)
{
    stop_in_mid_stream(WRITE);
}

CASE(large_reads_from_a_target_that_stops)
{
    stop_in_mid_stream(READ);
}

CASE(deregistering_under_large_reads)
{
    struct large s = begin(READ);
    if (parent) {
        complete_up_to(&s, WELL_UNDER_WAY);
        CHECK_EQ(ibv_dereg_mr(s.region.mr), 0);
        /* The end first: that is where copies are still to come. */
        for (size_t i = MESSAGES; i--;)
            blank(s.region.bytes + i * SLOT, SLOT);
        linger();
        CHECK_BLANK(s.region.bytes, s.region.length);
    }
    barrier();
}
