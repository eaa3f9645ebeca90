/* On-demand paging. */
#include "loopback.h"

#include <sys/mman.h>

#define READ_WRITE (PROT_READ | PROT_WRITE)
#define ON_DEMAND (FULL_ACCESS | IBV_ACCESS_ON_DEMAND)
#define PIECE (3 * MIB + 5)

/* Each operation goes to pages that neither side has used yet. */
static void move_untouched_pieces(struct region region)
{
    static const enum ibv_wr_opcode ops[] = {SEND, WRITE, READ};
    struct endpoint *e = connected();
    region = shared(region);
    for (size_t i = 0; i < COUNT(ops); i++) {
        size_t offset = i * 8 * MIB + 77;
        note("opcode %d", ops[i]);
        if (is_source(ops[i]))
            fill(region.bytes + offset, PIECE, i);
        move_piece(e, ops[i], local(&region, offset, PIECE), remote(&region, offset));
        CHECK_FILLED(region.bytes + offset, PIECE, i);
    }
}

CASE(paging_on_both_sides)
{
    move_untouched_pieces(region_over(default_pd, map_pages(24 * MIB, READ_WRITE), 24 * MIB, ON_DEMAND));
}

CASE(paging_the_whole_process)
{
    struct region region = region_over(default_pd, NULL, SIZE_MAX, ON_DEMAND);
    region.bytes = map_pages(24 * MIB, READ_WRITE);
    move_untouched_pieces(region);
}

SOLO_CASE(paging_follows_the_mapping)
{
    uint8_t *bytes = map_pages(PAGE, READ_WRITE);
    uint32_t rkey = region_over(default_pd, bytes, PAGE, ON_DEMAND).mr->rkey;
    CHECK_REACHES(default_pd, rkey, bytes);
    int replacing = MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED;
    CHECK(mmap(bytes, PAGE, PROT_NONE, replacing, -1, 0) == bytes);
    CHECK_SHUT(default_pd, rkey, bytes);
    CHECK(mmap(bytes, PAGE, READ_WRITE, replacing, -1, 0) == bytes);
    CHECK_REACHES(default_pd, rkey, bytes);
}

static int prefetch(struct ibv_pd *pd, struct ibv_sge piece, enum ibv_advise_mr_advice advice)
{
    return ibv_advise_mr(pd, advice, IBV_ADVISE_MR_FLAG_FLUSH, &piece, 1);
}

SOLO_CASE(prefetching)
{
    enum ibv_advise_mr_advice reading = IBV_ADVISE_MR_ADVICE_PREFETCH;
    enum ibv_advise_mr_advice writing = IBV_ADVISE_MR_ADVICE_PREFETCH_WRITE;
    uint8_t *bytes = map_pages(4 * MIB, READ_WRITE);
    struct region paged = region_over(default_pd, bytes, 4 * MIB, ON_DEMAND);
    CHECK_EQ(prefetch(default_pd, whole(&paged), writing), 0);
    CHECK_REACHES(default_pd, paged.mr->rkey, bytes + 3 * MIB);

    struct region read_only = region_over(default_pd, bytes, PAGE, IBV_ACCESS_ON_DEMAND);
    struct region pinned = region_over(default_pd, bytes, PAGE, FULL_ACCESS);
    struct region absent = region_over(default_pd, map_pages(PAGE, PROT_NONE), PAGE, ON_DEMAND);
    CHECK_EQ(prefetch(default_pd, whole(&read_only), reading), 0);
    CHECK_EQ(prefetch(default_pd, whole(&read_only), writing), EPERM);
    CHECK_EQ(prefetch(default_pd, whole(&pinned), reading), EINVAL);
    CHECK_EQ(prefetch(default_pd, whole(&absent), reading), EFAULT);
    CHECK_EQ(prefetch(default_pd, local(&paged, 1, 4 * MIB), reading), EFAULT);
    CHECK_EQ(prefetch(ibv_alloc_pd(default_pd->context), whole(&paged), reading), EPERM);
    CHECK_EQ(prefetch(default_pd, (struct ibv_sge){(uintptr_t)bytes, 1, ~0u}, reading), ENOENT);
}
