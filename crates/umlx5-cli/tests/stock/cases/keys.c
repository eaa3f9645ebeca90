/* Every check that guards memory. A refused request fails its queue pair and changes no byte. */
#include "verbs.h"

/* One packet, so that a card has moved nothing when it finds the fault; and too long for libmlx5
 * to take out of the completion entry, which would need no key. */
#define LENGTH KIB

enum flaw { WRONG_TAG, UNKNOWN, WRONG_DOMAIN, BEFORE_START, PAST_END, WRAPPING, NO_RIGHT, GONE };

/* A piece of `buffer` that is flawed in just one way for a request that needs `right`. */
static struct ibv_sge flawed_piece(struct region *buffer, enum flaw flaw, unsigned right)
{
    unsigned access = FULL_ACCESS;
    if (flaw == NO_RIGHT)
        access = right == IBV_ACCESS_LOCAL_WRITE ? IBV_ACCESS_REMOTE_READ : access & ~right;
    struct ibv_pd *pd = flaw == WRONG_DOMAIN ? ibv_alloc_pd(default_pd->context) : default_pd;
    CHECK(pd);
    struct region region = region_over(pd, buffer->bytes + LENGTH, LENGTH, access);
    struct ibv_sge piece = whole(&region);
    if (right & REMOTE_ACCESS)
        piece.lkey = region.mr->rkey;

    switch (flaw) {
    case WRONG_TAG:
        piece.lkey ^= 1;
        break;
    case UNKNOWN:
        piece.lkey ^= 0xfff00000;
        break;
    case BEFORE_START:
        piece.addr--;
        break;
    case PAST_END:
        piece.addr++;
        break;
    case WRAPPING:
        piece.addr = -(LENGTH / 2);
        break;
    case GONE:
        CHECK_EQ(ibv_dereg_mr(region.mr), 0);
        break;
    case WRONG_DOMAIN:
    case NO_RIGHT:
        break;
    }
    return piece;
}

/* The places where a key is used, and what each side hears when it is refused there. */
static const struct use {
    const char *name;
    enum ibv_wr_opcode op;
    bool in_parent;
    unsigned right;
    enum ibv_wc_status status;
} uses[] = {
    {"source of a send", SEND, true, 0, IBV_WC_LOC_PROT_ERR},
    {"source of a write", WRITE, true, 0, IBV_WC_LOC_PROT_ERR},
    {"buffer of a read", READ, true, IBV_ACCESS_LOCAL_WRITE, IBV_WC_LOC_PROT_ERR},
    {"buffer of a receive", SEND, false, IBV_ACCESS_LOCAL_WRITE, IBV_WC_REM_OP_ERR},
    {"target of a write", WRITE, false, IBV_ACCESS_REMOTE_WRITE, IBV_WC_REM_ACCESS_ERR},
    {"target of a read", READ, false, IBV_ACCESS_REMOTE_READ, IBV_WC_REM_ACCESS_ERR},
};

static void refuse(const struct use *use, enum flaw flaw, size_t burst)
{
    note("%s, burst of %zu", use->name, burst);
    struct endpoint *e = connected();
    struct region buffer = new_region(3 * LENGTH);
    if (is_source(use->op))
        fill(buffer.bytes, buffer.length, 1);
    struct ibv_sge mine = parent == use->in_parent ? flawed_piece(&buffer, flaw, use->right)
                                                   : local(&buffer, 0, LENGTH);
    if (!parent && use->op == SEND)
        post_receive(e, 0, mine);
    struct ibv_sge theirs = mine;
    swap(&theirs);

    if (parent) {
        struct request requests[burst];
        for (size_t i = 0; i < burst; i++)
            requests[i] = REQUEST(use->op, .local = mine, .remote = theirs, .id = i);
        post_batch(e, requests, burst);
        for (size_t i = 0; i < burst; i++)
            CHECK_EQ(expect(e, i ? IBV_WC_WR_FLUSH_ERR : use->status).wr_id, i);
        CHECK_EQ(state_of(e), IBV_QPS_ERR);
    } else if (use->status == IBV_WC_REM_OP_ERR) {
        expect(e, IBV_WC_LOC_PROT_ERR);
    }
    barrier();
    if (is_source(use->op))
        CHECK_FILLED(buffer.bytes, buffer.length, 1);
    else
        CHECK_BLANK(buffer.bytes, buffer.length);
    free_endpoint(e);
}

static void refuse_everywhere(enum flaw flaw)
{
    for (size_t i = 0; i < COUNT(uses); i++) {
        /* Reading one's own memory takes no right. */
        if (flaw == NO_RIGHT && !uses[i].right)
            continue;
        refuse(&uses[i], flaw, 1);
        refuse(&uses[i], flaw, 8);
    }
}

CASE(wrong_tag)
{
    refuse_everywhere(WRONG_TAG);
}

CASE(unknown_key)
{
    refuse_everywhere(UNKNOWN);
}

CASE(wrong_domain)
{
    refuse_everywhere(WRONG_DOMAIN);
}

CASE(before_the_start)
{
    refuse_everywhere(BEFORE_START);
}

CASE(past_the_end)
{
    refuse_everywhere(PAST_END);
}

CASE(address_that_wraps)
{
    refuse_everywhere(WRAPPING);
}

CASE(missing_right)
{
    refuse_everywhere(NO_RIGHT);
}

CASE(deregistered)
{
    refuse_everywhere(GONE);
}

/* The first packet of a write carries its whole length, so none of it lands. */
CASE(long_write_past_the_end)
{
    struct endpoint *e = connected();
    struct region region = shared(new_region(8 * MIB));
    if (parent) {
        fill(region.bytes, region.length, 1);
        complete(e, IBV_WC_REM_ACCESS_ERR, WRITE, .local = whole(&region),
                 .remote = remote(&region, 1));
    }
    barrier();
    if (!parent)
        CHECK_BLANK(region.bytes, region.length);
}

/* The parent has used the old key, and the driver recycles keys for the same memory. */
CASE(old_key_after_registering_again)
{
    struct endpoint *e = connected();
    struct region region = shared(new_region(LENGTH));
    move_piece(e, WRITE, whole(&region), remote(&region, 0));
    uint32_t old_key = region.mr->rkey;
    for (int i = 0; i < 200; i++) {
        CHECK_EQ(ibv_dereg_mr(region.mr), 0);
        region.mr = region_over(default_pd, region.bytes, LENGTH, FULL_ACCESS).mr;
        CHECK(region.mr->rkey != old_key);
    }
    barrier();
    if (parent) {
        fill(region.bytes, LENGTH, 1);
        complete(e, IBV_WC_REM_ACCESS_ERR, WRITE, .local = whole(&region),
                 .remote = remote(&region, 0));
    }
    barrier();
    if (!parent)
        CHECK_BLANK(region.bytes, LENGTH);
}

/* The key is good, but belongs to a third party: here, the requester. */
CASE(key_of_another_process)
{
    struct endpoint *e = connected();
    struct region from = new_region(LENGTH), to = new_region(LENGTH);
    fill(from.bytes, LENGTH, 1);
    barrier();
    if (parent)
        complete(e, IBV_WC_REM_ACCESS_ERR, WRITE, .local = whole(&from), .remote = exposed(&to, 0));
    barrier();
    CHECK_BLANK(to.bytes, LENGTH);
}

/* The specification counts an operation that the queue pair does not allow as unsupported. */
static void refuse_operation(enum ibv_wr_opcode op, unsigned allowed)
{
    struct endpoint *e = connected(.access = allowed);
    struct region region = new_region(LENGTH);
    if (is_source(op))
        fill(region.bytes, LENGTH, 1);
    region = shared(region);
    if (parent)
        complete(e, IBV_WC_REM_INV_REQ_ERR, op, .local = whole(&region),
                 .remote = remote(&region, 0));
    else
        expect_event(IBV_EVENT_QP_REQ_ERR, e->qp);
    barrier();
    if (!is_source(op))
        CHECK_BLANK(region.bytes, LENGTH);
}

CASE(queue_pair_without_the_right)
{
    refuse_operation(WRITE, IBV_ACCESS_REMOTE_READ);
    refuse_operation(READ, IBV_ACCESS_REMOTE_WRITE);
}

CASE(receive_buffer_too_short)
{
    for (size_t length = LENGTH; length <= MIB; length *= 32) {
        note("%zu bytes", length);
        struct endpoint *e = connected();
        struct region region = new_region(length);
        if (parent) {
            memset(region.bytes, 0, length);
            complete(e, IBV_WC_REM_INV_REQ_ERR, SEND, .local = whole(&region));
        } else {
            post_receive(e, 1, local(&region, 0, length - 1));
            post_receive(e, 2, whole(&region));
            CHECK_EQ(expect(e, IBV_WC_LOC_LEN_ERR).wr_id, 1);
            CHECK_EQ(expect(e, IBV_WC_WR_FLUSH_ERR).wr_id, 2);
            CHECK_BLANK(region.bytes + length - 1, 1);
        }
        CHECK_EQ(state_of(e), IBV_QPS_ERR);
    }
}
