/* Cases to run under a sanitizer, Valgrind or a debugger. */
#include "loopback.h"

#include <fcntl.h>
#include <stdio.h>
#include <sys/mman.h>
#include <unistd.h>

static void clean_up(struct ibv_mr *mr, struct endpoint *e)
{
    CHECK(!mr || !ibv_dereg_mr(mr));
    if (e)
        free_endpoint(e);
    close_domain(default_pd);
}

/* Bytes land in memory that the program has never written. */
CASE(bytes_arrive_in_uninitialised_memory)
{
    struct endpoint *e = connected();
    enum ibv_wr_opcode ops[] = {SEND, WRITE, READ};
    size_t lengths[] = {24, 5000, 300 * KIB};
    for (size_t i = 0; i < COUNT(ops) * COUNT(lengths); i++) {
        enum ibv_wr_opcode op = ops[i % COUNT(ops)];
        size_t length = lengths[i / COUNT(ops)];
        struct region region = shared(region_over(default_pd, malloc(length), length, FULL_ACCESS));
        /* Padding, as a structure has, may be sent without being set. */
        if (is_source(op))
            fill(region.bytes, length - 8, i);
        move_piece(e, op, whole(&region), remote(&region, 0));
        CHECK_FILLED(region.bytes, length - 8, i);
        free_region(&region);
    }
    clean_up(NULL, e);
}

/* A tool that passed everything would pass the rest for the wrong reason. */
SOLO_CASE(a_block_is_leaked)
{
    static void *volatile block;
    for (int i = 0; i < 8; i++)
        CHECK(block = malloc(4321));
    clean_up(NULL, NULL);
}

SOLO_CASE(a_large_block_is_freed_while_registered)
{
    struct region region = new_region(MIB);
    CHECK_REACHES(default_pd, region.mr->rkey, region.bytes + PAGE);
    free(region.bytes);
    CHECK_SHUT(default_pd, region.mr->rkey, region.mr->addr + PAGE);
    clean_up(region.mr, NULL);
}

SOLO_CASE(memory_is_taken_in_three_ways)
{
    int access = PROT_READ | PROT_WRITE, flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED;
    uint8_t *pages = map_pages(4 * PAGE, access);
    struct ibv_mr *mr = region_over(default_pd, pages, 4 * PAGE, FULL_ACCESS).mr;
    CHECK(mremap(pages, 4 * PAGE, 3 * PAGE, 0) == pages);
    CHECK(!munmap(pages + 2 * PAGE, PAGE));
    CHECK(mmap(pages + PAGE, PAGE, access, flags, -1, 0) == pages + PAGE);
    CHECK_REACHES(default_pd, mr->rkey, pages);
    for (int page = 1; page < 4; page++)
        CHECK_SHUT(default_pd, mr->rkey, pages + page * PAGE);
    clean_up(mr, NULL);
}

/* The debugger stops the parent here, creates "stopped", and goes on once "served" exists. */
__attribute__((noipa)) void stop_here(void)
{
}

CASE(target_waits_at_a_breakpoint)
{
    struct endpoint *e = connected();
    struct region region = shared(new_region(2 * PAGE));
    if (parent) {
        stop_here();
        CHECK_FILLED(region.bytes, PAGE, 1);
        return;
    }
    AWAIT(!access("stopped", F_OK));
    fill(region.bytes, PAGE, 1);
    perform(e, WRITE, .local = local(&region, 0, PAGE), .remote = remote(&region, 0));
    perform(e, READ, .local = local(&region, PAGE, PAGE), .remote = remote(&region, 0));
    CHECK_FILLED(region.bytes + PAGE, PAGE, 1);
    CHECK(creat("served", 0600) >= 0);
}
