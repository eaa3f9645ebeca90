/* Registered memory whose mapping changes.
 *
 * A card would go on using the pinned pages. This one has none, so it must refuse the affected
 * pages and leave the address's next owner alone. The child owns the memory. */
#include "verbs.h"

#include <malloc.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#define WRITABLE (PROT_READ | PROT_WRITE)
#define LENGTH (8 * MIB)
/* Every way of losing memory below takes at least these pages of the region. */
#define LOST_AT (4 * MIB)
#define LOST (16 * PAGE)
#define PROBE (2 * PAGE)

struct loss {
    uint8_t *(*allocate)(void);
    /* Takes the pages from the region, and gives their address a new owner unless `leaves_hole`. */
    void (*lose)(uint8_t *region);
    bool leaves_hole;
    bool takes_all;
};

/* The ways to reach lost pages. Each costs a connection. */
static const struct attempt {
    enum ibv_wr_opcode op;
    bool by_owner;
    size_t offset, burst;
    enum ibv_wc_status status;
} attempts[] = {
    {WRITE, false, LOST_AT, 1, IBV_WC_REM_ACCESS_ERR},
    {WRITE, false, LOST_AT + LOST - PROBE, 8, IBV_WC_REM_ACCESS_ERR},
    {WRITE, false, LOST_AT - PAGE, 1, IBV_WC_REM_ACCESS_ERR},
    {READ, false, LOST_AT, 1, IBV_WC_REM_ACCESS_ERR},
    {READ, false, LOST_AT, 8, IBV_WC_REM_ACCESS_ERR},
    {SEND, false, LOST_AT, 1, IBV_WC_REM_OP_ERR},
    {WRITE, true, LOST_AT, 1, IBV_WC_LOC_PROT_ERR},
    {READ, true, LOST_AT, 1, IBV_WC_LOC_PROT_ERR},
};

static void attempt(struct endpoint *e, const struct attempt *a, struct region *region)
{
    note("opcode %d by the %s at %zu, burst of %zu", a->op, a->by_owner ? "owner" : "peer",
         a->offset, a->burst);
    struct ibv_sge piece = local(region, a->offset, PROBE);
    if (parent != a->by_owner) {
        struct request requests[a->burst];
        for (size_t i = 0; i < a->burst; i++)
            requests[i] = REQUEST(a->op, .local = piece, .remote = remote(region, a->offset));
        post_batch(e, requests, a->burst);
        expect(e, a->status);
    } else if (a->op == SEND) {
        post_receive(e, 0, piece);
        expect(e, IBV_WC_LOC_PROT_ERR);
    }
    barrier();
}

static void check_usable(struct endpoint *e, struct region *region, size_t offset)
{
    note("writing at %zu", offset);
    if (parent)
        fill(region->bytes + offset, PROBE, 2);
    move_piece(e, WRITE, local(region, offset, PROBE), remote(region, offset));
    CHECK_FILLED(region->bytes + offset, PROBE, 2);
}

static uint8_t *from_mmap(void)
{
    return map_pages(LENGTH, WRITABLE);
}

static void survive(struct loss loss)
{
    /* Made first, so that nothing of theirs can move into the freed addresses. */
    struct endpoint *healthy = connected(), *doomed[COUNT(attempts)];
    for (size_t i = 0; i < COUNT(attempts); i++)
        doomed[i] = connected(.depth = 8);
    uint8_t *bytes = parent ? from_mmap() : loss.allocate(), *lost = bytes + LOST_AT;
    struct region region = shared(region_over(default_pd, bytes, LENGTH, FULL_ACCESS));
    check_usable(healthy, &region, LOST_AT);

    bool has_new_owner = !parent && !loss.leaves_hole;
    if (parent)
        fill(lost, LOST, 1);
    else
        loss.lose(bytes);
    if (has_new_owner)
        blank(lost, LOST);
    barrier();

    for (size_t i = 0; i < COUNT(attempts); i++) {
        attempt(doomed[i], &attempts[i], &region);
        if (parent)
            CHECK_FILLED(lost, LOST, 1);
        if (has_new_owner)
            CHECK_BLANK(lost, LOST);
    }
    if (!loss.takes_all) {
        check_usable(healthy, &region, LOST_AT - PROBE);
        check_usable(healthy, &region, LOST_AT + LOST);
    }
    CHECK_EQ(ibv_dereg_mr(region.mr), 0);

    if (!loss.leaves_hole) {
        struct region again = shared(region_over(default_pd, lost, LOST, FULL_ACCESS));
        check_usable(healthy, &again, 0);
    }
}

/* Maps new pages over the lost range, which need not start on a page. */
static void move_in(uint8_t *region, int how)
{
    uintptr_t start = (uintptr_t)region + LOST_AT, first = start & -PAGE;
    CHECK_EQ(mmap((void *)first, start - first + LOST, WRITABLE, MAP_PRIVATE | MAP_ANONYMOUS | how,
                  -1, 0),
             first);
}

static void by_munmap_alone(uint8_t *region)
{
    CHECK(!munmap(region + LOST_AT, LOST));
}

CASE(munmap_leaving_a_hole)
{
    survive((struct loss){.allocate = from_mmap, .lose = by_munmap_alone, .leaves_hole = true});
}

static void by_munmap(uint8_t *region)
{
    by_munmap_alone(region);
    move_in(region, MAP_FIXED_NOREPLACE);
}

CASE(munmap_and_a_new_mapping)
{
    survive((struct loss){.allocate = from_mmap, .lose = by_munmap});
}

static void by_syscall(uint8_t *region)
{
    CHECK(!syscall(SYS_munmap, region + LOST_AT, LOST));
    move_in(region, MAP_FIXED_NOREPLACE);
}

CASE(munmap_through_syscall)
{
    survive((struct loss){.allocate = from_mmap, .lose = by_syscall});
}

static void by_fixed_mapping(uint8_t *region)
{
    move_in(region, MAP_FIXED);
}

CASE(mapping_over_the_region)
{
    survive((struct loss){.allocate = from_mmap, .lose = by_fixed_mapping});
}

static void remap(uint8_t *from, uint8_t *to)
{
    CHECK(mremap(from, LOST, LOST, MREMAP_MAYMOVE | MREMAP_FIXED, to) == to);
}

static void by_moving_out(uint8_t *region)
{
    remap(region + LOST_AT, map_pages(LOST, PROT_NONE));
    move_in(region, MAP_FIXED_NOREPLACE);
}

CASE(mremap_out_of_the_region)
{
    survive((struct loss){.allocate = from_mmap, .lose = by_moving_out});
}

static void by_moving_over(uint8_t *region)
{
    remap(map_pages(LOST, WRITABLE), region + LOST_AT);
}

CASE(mremap_over_the_region)
{
    survive((struct loss){.allocate = from_mmap, .lose = by_moving_over});
}

static void by_shrinking(uint8_t *region)
{
    CHECK(mremap(region, LOST_AT + LOST, LOST_AT, 0) == region);
    move_in(region, MAP_FIXED_NOREPLACE);
}

CASE(mremap_shrinking_the_region)
{
    survive((struct loss){.allocate = from_mmap, .lose = by_shrinking});
}

static void by_discarding(uint8_t *region)
{
    CHECK(!madvise(region + LOST_AT, LOST, MADV_DONTNEED));
}

CASE(discarded_pages)
{
    survive((struct loss){.allocate = from_mmap, .lose = by_discarding});
}

/* Hides a pointer's origin, since using an address after `free` is the point here. */
static uint8_t *opaque(void *pointer)
{
    void *volatile hidden = pointer;
    return hidden;
}

static uint8_t *from_a_big_malloc(void)
{
    CHECK(mallopt(M_MMAP_THRESHOLD, MIB));
    return malloc(LENGTH);
}

static void by_free(uint8_t *region)
{
    free(opaque(region));
    move_in(region, MAP_FIXED_NOREPLACE);
}

CASE(freeing_a_big_block)
{
    survive((struct loss){.allocate = from_a_big_malloc, .lose = by_free, .takes_all = true});
}

static uint8_t *from_the_top_of_the_heap(void)
{
    CHECK(mallopt(M_MMAP_THRESHOLD, 2 * LENGTH) && mallopt(M_TRIM_THRESHOLD, MIB));
    /* Later allocations go in the gap below the block, and so cannot hold the heap's top up. */
    uint8_t *gap = opaque(malloc(MIB)), *block = opaque(malloc(LENGTH));
    free(gap);
    return block;
}

static void by_trimming(uint8_t *region)
{
    free(opaque(region));
    CHECK((uint8_t *)sbrk(0) < region + LOST_AT - PAGE);
    uint8_t *next = opaque(malloc(LENGTH));
    CHECK(next <= region + LOST_AT && region + LOST_AT + LOST <= next + LENGTH);
}

CASE(heap_trimming)
{
    survive((struct loss){.allocate = from_the_top_of_the_heap, .lose = by_trimming,
                          .takes_all = true});
}

/* Registration caches count on a key outliving a `free` that unmaps nothing. */
CASE(freeing_a_small_block_keeps_its_key)
{
    struct endpoint *e = connected();
    struct region region = shared(new_region(900));
    free(opaque(region.bytes));
    CHECK(opaque(malloc(region.length)) == region.bytes);
    if (parent)
        fill(region.bytes, region.length, 1);
    move_piece(e, WRITE, whole(&region), remote(&region, 0));
    CHECK_FILLED(region.bytes, region.length, 1);
}

/* A card reaches pinned pages whatever the page tables say. */
static void move_while_protected(struct endpoint *e, enum ibv_wr_opcode op, size_t length,
                                 int protection)
{
    note("opcode %d, %zu bytes, protection %d", op, length, protection);
    uint8_t *pages = map_pages(length, WRITABLE);
    struct region region = shared(region_over(default_pd, pages, length, FULL_ACCESS));
    if (is_source(op))
        fill(pages, length, 1);
    CHECK(!mprotect(pages, length, protection));
    move_piece(e, op, whole(&region), remote(&region, 0));
    CHECK(!mprotect(pages, length, WRITABLE));
    CHECK_FILLED(pages, length, 1);
}

CASE(mprotect_after_registration)
{
    static const enum ibv_wr_opcode ops[] = {SEND, WRITE, READ};
    struct endpoint *e = connected();
    for (size_t i = 0; i < COUNT(ops); i++) {
        for (size_t length = PAGE; length <= MIB; length *= 256) {
            move_while_protected(e, ops[i], length, PROT_READ);
            move_while_protected(e, ops[i], length, PROT_NONE);
        }
    }
}
