/* Each kind of request moves exactly its bytes and reports what it did. */
#include "verbs.h"

#include <sys/mman.h>

#define GUARD 128

/* Moves `length` bytes between odd addresses, and checks that their neighbours are untouched. */
static void move_exactly(struct endpoint *e, enum ibv_wr_opcode op, size_t length)
{
    note("opcode %d, %zu bytes", op, length);
    struct region region = shared(new_region(length + 2 * GUARD));
    size_t in_parent = 1 + length % 61, in_child = 1 + length % 67;
    size_t offset = parent ? in_parent : in_child;
    if (is_source(op)) {
        memset(region.bytes, 0, region.length);
        fill(region.bytes + offset, length, length);
    }
    move_piece(e, op, local(&region, offset, length), remote(&region, in_child));
    CHECK_FILLED(region.bytes + offset, length, length);
    if (!is_source(op)) {
        CHECK_BLANK(region.bytes, offset);
        CHECK_BLANK(region.bytes + offset + length, 2 * GUARD - offset);
    }
    free_region(&region);
}

static void move_every_size(struct endpoint *e, enum ibv_wr_opcode op)
{
    for (size_t power = 2; power <= 2 * MIB; power *= power < 128 ? 2 : 4)
        for (size_t length = power - 1; length <= power + 1; length++)
            move_exactly(e, op, length);
}

CASE(sends_of_every_size)
{
    move_every_size(connected(), SEND);
}

CASE(writes_of_every_size)
{
    move_every_size(connected(), WRITE);
}

CASE(reads_of_every_size)
{
    move_every_size(connected(), READ);
}

CASE(huge_messages)
{
    struct endpoint *e = connected();
    move_exactly(e, SEND, 21 * MIB + 1);
    move_exactly(e, WRITE, 33 * MIB + 5);
    move_exactly(e, READ, 25 * MIB - 3);
}

/* A request for no bytes names no memory, so its key is not checked. */
static void zero_length(struct endpoint *e)
{
    struct ibv_sge nowhere = {.addr = 0x1000, .lkey = 0xbad00};
    move_piece(e, SEND, nowhere, nowhere);
    move_piece(e, WRITE, nowhere, nowhere);
    move_piece(e, READ, nowhere, nowhere);
}

CASE(zero_length_requests)
{
    zero_length(connected());
}

static void with_immediate(struct endpoint *e, enum ibv_wr_opcode op, size_t length)
{
    note("opcode %d, %zu bytes", op, length);
    bool is_send = op == IBV_WR_SEND_WITH_IMM;
    uint32_t immediate = 0xa1b2c3d4 + length;
    struct region written = shared(new_region(length + 1)), inbox = new_region(length + 1);
    if (parent) {
        fill(written.bytes, length, 1);
        struct ibv_wc wc = perform(e, op, .local = local(&written, 0, length),
                                   .remote = remote(&written, 0), .immediate = immediate);
        CHECK_EQ(wc.opcode, is_send ? IBV_WC_SEND : IBV_WC_RDMA_WRITE);
        return;
    }
    post_receive(e, length, whole(&inbox));
    struct ibv_wc wc = expect_success(e);
    CHECK_EQ(wc.wr_id, length);
    CHECK_EQ(wc.opcode, is_send ? IBV_WC_RECV : IBV_WC_RECV_RDMA_WITH_IMM);
    CHECK_EQ(wc.wc_flags, IBV_WC_WITH_IMM);
    CHECK_EQ(be32toh(wc.imm_data), immediate);
    CHECK_EQ(wc.byte_len, length);
    CHECK_FILLED(is_send ? inbox.bytes : written.bytes, length, 1);
    CHECK_BLANK(is_send ? written.bytes : inbox.bytes, length + 1);
}

static void immediates(struct endpoint *e)
{
    static const size_t lengths[] = {0, 5, 3000, 300001};
    for (size_t i = 0; i < COUNT(lengths); i++) {
        with_immediate(e, IBV_WR_SEND_WITH_IMM, lengths[i]);
        with_immediate(e, IBV_WR_RDMA_WRITE_WITH_IMM, lengths[i]);
    }
}

CASE(immediate_data)
{
    immediates(connected());
}

/* Inline bytes need no key and may be reused at once. On a short queue they also wrap its end. */
static void inlines(struct endpoint *e)
{
    size_t most = e->options.max_inline;
    struct region region = shared(new_region(2 * most));
    uint8_t *unregistered = malloc(most);
    for (size_t length = 1; length <= most; length += 3) {
        note("%zu bytes", length);
        if (parent) {
            struct ibv_sge bytes = {(uintptr_t)unregistered, length, 0};
            fill(unregistered, length, length);
            post(e, WRITE, .local = bytes, .remote = remote(&region, 0), .flags = IBV_SEND_INLINE);
            post(e, SEND, .local = bytes, .flags = IBV_SEND_INLINE);
            blank(unregistered, length);
            expect_success(e);
            expect_success(e);
        } else {
            post_receive(e, 0, local(&region, most, most));
            CHECK_EQ(expect_success(e).byte_len, length);
            CHECK_FILLED(region.bytes, length, length);
            CHECK_FILLED(region.bytes + most, length, length);
        }
        barrier();
    }
}

CASE(inline_data)
{
    inlines(connected(.depth = 4, .max_inline = 400));
}

#define PIECES 6

/* Each side cuts the message differently, into pieces with their own keys. */
static void lists(struct endpoint *e, enum ibv_wr_opcode op)
{
    static const size_t cuts[2][PIECES] = {{70001, 1, 4096, 13, 200000, 31},
                                           {7, 131072, 33, 143000, 29, 1}};
    note("opcode %d", op);
    size_t length = 0;
    for (int i = 0; i < PIECES; i++)
        length += cuts[parent][i];
    struct region flat = new_region(length), pieces[PIECES];
    struct ibv_sge list[PIECES];
    uint8_t *message = malloc(length);
    fill(message, length, op);
    if (is_source(op))
        memcpy(flat.bytes, message, length);
    for (size_t i = 0, at = 0; i < PIECES; at += cuts[parent][i++]) {
        pieces[i] = new_region(cuts[parent][i] + GUARD);
        list[i] = local(&pieces[i], 0, cuts[parent][i]);
        if (is_source(op))
            memcpy(pieces[i].bytes, message + at, list[i].length);
    }
    flat = shared(flat);

    if (parent) {
        perform(e, op, .list = list, .count = PIECES, .remote = remote(&flat, 0));
    } else if (op == SEND) {
        post_receive_list(e, 0, list, PIECES);
        CHECK_EQ(expect_success(e).byte_len, length);
    }
    barrier();

    if (!parent && op != SEND) {
        CHECK_SAME(flat.bytes, message, length);
        return;
    }
    for (size_t i = 0, at = 0; i < PIECES; at += list[i++].length) {
        CHECK_SAME(pieces[i].bytes, message + at, list[i].length);
        CHECK_BLANK(pieces[i].bytes + list[i].length, GUARD);
    }
}

static void all_lists(struct endpoint *e)
{
    lists(e, SEND);
    lists(e, WRITE);
    lists(e, READ);
}

CASE(gather_and_scatter_lists)
{
    all_lists(connected(.max_sge = PIECES));
}

CASE(extended_calls)
{
    struct endpoint *e = connected(.extended = true, .depth = 4, .max_sge = PIECES,
                                   .max_inline = 200);
    check_connection(e);
    zero_length(e);
    immediates(e);
    inlines(e);
    all_lists(e);
}

/* The fenced write forwards what the read before it fetched. */
CASE(fence_waits_for_reads)
{
    struct endpoint *e = connected();
    struct region region = shared(new_region(4 * MIB));
    for (size_t length = 100; length <= 2 * MIB; length *= 5) {
        note("%zu bytes", length);
        if (!parent)
            fill(region.bytes, length, length);
        barrier();
        if (parent) {
            struct ibv_sge buffer = local(&region, 0, length);
            struct request pair[] = {
                REQUEST(READ, .local = buffer, .remote = remote(&region, 0), .unsignalled = true),
                REQUEST(WRITE, .local = buffer, .remote = remote(&region, 2 * MIB),
                        .flags = IBV_SEND_FENCE),
            };
            post_batch(e, pair, COUNT(pair));
            expect_success(e);
        }
        barrier();
        if (!parent)
            CHECK_FILLED(region.bytes + 2 * MIB, length, length);
    }
}

/* Posts 32 writes, of which every eighth asks for a completion. */
static void signal_some(struct endpoint *e, unsigned completion_every)
{
    struct region region = shared(new_region(32 * KIB));
    if (parent) {
        fill(region.bytes, region.length, 1);
        for (unsigned i = 0; i < 32; i++)
            post(e, WRITE, .local = local(&region, i * KIB, KIB), .id = i + 1,
                 .remote = remote(&region, i * KIB), .unsignalled = (i + 1) % 8);
        for (unsigned id = completion_every; id <= 32; id += completion_every)
            CHECK_EQ(expect_success(e).wr_id, id);
    }
    barrier();
    expect_nothing(e);
    CHECK_FILLED(region.bytes, region.length, 1);
}

CASE(unsignalled_requests)
{
    signal_some(connected(), 8);
}

CASE(queue_that_signals_all)
{
    signal_some(connected(.signal_all = true), 1);
}

CASE(region_with_its_own_io_address)
{
    const uint64_t io_address = 0x7700000000 + 5 * PAGE + 24;
    struct endpoint *e = connected();
    struct region region = {.bytes = map_pages(4 * MIB, PROT_READ | PROT_WRITE) + 24};
    blank(region.bytes, 3 * MIB);
    region.mr = ibv_reg_mr_iova(default_pd, region.bytes, 3 * MIB, io_address, FULL_ACCESS);
    CHECK(region.mr);
    region = shared(region);
    if (parent)
        fill(region.bytes + 9, 2 * MIB, 1);
    move_piece(e, WRITE, (struct ibv_sge){io_address + 9, 2 * MIB, region.mr->lkey},
               (struct ibv_sge){io_address + 9, 0, region.peer.lkey});
    CHECK_BLANK(region.bytes, 9);
    CHECK_FILLED(region.bytes + 9, 2 * MIB, 1);
}
