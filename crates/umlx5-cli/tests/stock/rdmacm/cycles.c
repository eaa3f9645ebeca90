/* Connections that come and go leave nothing behind, and complete nothing once they are gone. */
#include "rdmacm/ids.h"

#include <dirent.h>
#include <stdio.h>

#define MAX_ROUNDS 12
#define BURST 12

static struct ibv_cq *cq;

static size_t entries_in(const char *path)
{
    DIR *directory = opendir(path);
    CHECK(directory);
    size_t count = 0;
    while (readdir(directory))
        count++;
    closedir(directory);
    return count;
}

static size_t private_kib(void)
{
    FILE *file = fopen("/proc/self/smaps_rollup", "r");
    CHECK(file);
    char line[128];
    size_t kib = 0;
    while (fgets(line, sizeof line, file) && sscanf(line, "Anonymous: %zu", &kib) != 1)
        ;
    fclose(file);
    CHECK(kib);
    return kib;
}

struct holdings {
    size_t descriptors, threads, mappings, fabric_files, kib;
};

static struct holdings holdings(void)
{
    return (struct holdings){entries_in("/proc/self/fd"), entries_in("/proc/self/task"),
                             entries_in("/proc/self/map_files"), entries_in(getenv("UMLX5_FABRIC")),
                             private_kib()};
}

/* Tables grow until they fit the work, but a leak grows in every round. So one round must leave
 * both processes exactly as it found them. */
static void repeat_until_steady(void (*cycle)(void), int cycles)
{
    struct holdings before = holdings();
    for (int round = 1;; round++) {
        barrier();
        for (int i = 0; i < cycles; i++)
            cycle();
        barrier();
        struct holdings after = holdings();
        bool is_steady = !memcmp(&before, &after, sizeof after), is_peer_steady = is_steady;
        swap(&is_peer_steady);
        if (is_steady && is_peer_steady)
            break;
        if (round >= MAX_ROUNDS && !is_steady)
            fail(HERE, "still growing: %zd descriptors, %zd threads, %zd mappings, %zd files, %zd KiB",
                 after.descriptors - before.descriptors, after.threads - before.threads,
                 after.mappings - before.mappings, after.fabric_files - before.fabric_files,
                 after.kib - before.kib);
        before = after;
    }
    linger();
    CHECK_EQ(ibv_poll_cq(cq, 1, &(struct ibv_wc){0}), 0);
    CHECK(!ibv_destroy_cq(cq));
}

static void call_and_hang_up(void)
{
    struct rdma_cm_id *id = routed_to(RDMA_PS_TCP, SERVER);
    equip(id, cq);
    CHECK(!rdma_connect(id, NULL));
    next_event(ESTABLISHED, 0);
    struct ibv_send_wr send = {.opcode = SEND, .send_flags = IBV_SEND_SIGNALED};
    CHECK(!ibv_post_send(id->qp, &send, &(struct ibv_send_wr *){0}));
    struct ibv_wc wc;
    AWAIT(ibv_poll_cq(cq, 1, &wc));
    CHECK(wc.status == IBV_WC_SUCCESS && wc.qp_num == id->qp->qp_num);
    CHECK(!rdma_disconnect(id));
    next_event(DISCONNECTED, 0);
    uint16_t port = ntohs(rdma_get_src_port(id));
    discard(id);
    CHECK_EQ(ibv_poll_cq(cq, 1, &wc), 0);

    id = new_id(RDMA_PS_TCP);
    CHECK(!rdma_bind_addr(id, at("127.0.0.1", port)));
    discard(id);
}

static void answer(void)
{
    struct rdma_cm_id *id = accept_next(cq);
    next_event(DISCONNECTED, 0);
    CHECK(!rdma_disconnect(id));
    struct ibv_wc wc;
    CHECK_EQ(ibv_poll_cq(cq, 1, &wc), 1);
    CHECK(wc.status == IBV_WC_SUCCESS && wc.qp_num == id->qp->qp_num);
    discard(id);
    CHECK_EQ(ibv_poll_cq(cq, 1, &wc), 0);
}

CASE(a_thousand_cycles_leak_nothing)
{
    struct rdma_cm_id *anchor = parent ? routed_to(RDMA_PS_TCP, SERVER) : listen_at(SERVER);
    CHECK(cq = ibv_create_cq(anchor->verbs, 16, NULL, NULL, 0));
    repeat_until_steady(parent ? call_and_hang_up : answer, 1000);
}

static struct region arena;
static uint64_t chance;

/* Each side destroys its queue pair while requests of every kind cross in both directions. libmlx5
 * then clears the completions that it has, so any that is polled afterwards came late. */
static void load_and_destroy(void)
{
    struct endpoint *e = connected(.cq = cq);
    for (int i = 0; i < BURST; i++)
        post_receive(e, 0, whole(&arena));
    for (int i = 0; i < BURST; i++)
        post(e, (enum ibv_wr_opcode[]){SEND, WRITE, READ}[i % 3],
             .local = local(&arena, 0, random_length(&chance, 16)), .remote = remote(&arena, 0));
    struct ibv_wc wc;
    for (size_t polls = random_below(&chance, BURST); polls; polls--)
        poll_once(e, &wc);
    free_endpoint(e);
    barrier();
    CHECK_EQ(ibv_poll_cq(cq, 1, &wc), 0);
}

CASE(destroying_under_load_leaks_nothing)
{
    chance = test_seed() + parent;
    arena = shared(new_region(64 * KIB));
    CHECK(cq = ibv_create_cq(default_pd->context, 4 * BURST, NULL, NULL, 0));
    repeat_until_steady(load_and_destroy, 500);
}
