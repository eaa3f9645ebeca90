/* A peer killed at any moment is a dead link to the survivor, and no harm to the fabric. */
#include "verbs.h"

#include <pthread.h>

#define VICTIMS 8
#define LENGTH (256 * KIB)

/* Each child learns which in the succession it is. The last is spared, and proves the fabric. */
static void outlive_victims(void (*meet)(int victim, enum ibv_wr_opcode), enum ibv_wr_opcode op)
{
    int victim = 0;
    if (parent) {
        for (; victim < VICTIMS; victim++) {
            note("victim %d", victim);
            tell(&victim, sizeof victim);
            meet(victim, op);
            replace_peer();
        }
        tell(&victim, sizeof victim);
    } else {
        hear(&victim, sizeof victim);
        if (victim < VICTIMS)
            meet(victim, op);
    }
    check_connection(connected());
}

static void *kill_soon(void *unused)
{
    nap_up_to(5000);
    kill_peer();
    return unused;
}

/* Receives, writes back and registers, so that death finds it in the middle of any of them. */
static _Noreturn void stay_busy(struct endpoint *e, struct region *region)
{
    struct request write = REQUEST(WRITE, .local = whole(region), .remote = remote(region, 0));
    for (int i = 0; i < 32; i++)
        post_receive(e, 0, whole(region));
    post_batch(e, &write, 1);
    for (;;) {
        if (expect_success(e).opcode == IBV_WC_RECV) {
            post_receive(e, 0, whole(region));
        } else {
            post_batch(e, &write, 1);
            CHECK_EQ(ibv_dereg_mr(region_over(default_pd, region->bytes, KIB, 0).mr), 0);
        }
    }
}

static void stream_until_death(int victim, enum ibv_wr_opcode op)
{
    struct endpoint *e = parent ? connected(IMPATIENT) : connected();
    struct region region = shared(new_region(LENGTH));
    if (!parent)
        stay_busy(e, &region);

    int window = victim & 1 ? 16 : 1;
    struct request request = REQUEST(op, .local = local(&region, 0, victim & 2 ? LENGTH : 8),
                                     .remote = remote(&region, 0));
    pthread_t killer;
    CHECK_EQ(pthread_create(&killer, NULL, kill_soon, NULL), 0);
    for (int i = 0; i < window; i++)
        post_batch(e, &request, 1);
    struct ibv_wc wc;
    while ((wc = next_completion(e)).status == IBV_WC_SUCCESS)
        post_batch(e, &request, 1);
    CHECK_EQ(wc.status, IBV_WC_RETRY_EXC_ERR);
    for (int i = 1; i < window; i++)
        expect(e, IBV_WC_WR_FLUSH_ERR);

    CHECK_EQ(pthread_join(killer, NULL), 0);
    free_endpoint(e);
    free_region(&region);
}

CASE(peer_killed_during_sends)
{
    outlive_victims(stream_until_death, SEND);
}

CASE(peer_killed_during_writes)
{
    outlive_victims(stream_until_death, WRITE);
}

CASE(peer_killed_during_reads)
{
    outlive_victims(stream_until_death, READ);
}

/* The child joins and leaves the fabric in a loop, while the parent holds a connection to it. */
static void come_and_go_until_death(int victim, enum ibv_wr_opcode op)
{
    struct endpoint *e = connected(IMPATIENT);
    while (!parent) {
        struct ibv_pd *pd = open_domain();
        struct endpoint *loop = new_endpoint(.pd = pd);
        connect_locally(loop, loop);
        perform(loop, WRITE, .id = victim);
        free_endpoint(loop);
        close_domain(pd);
    }
    /* The child posts no receive, so a send is being retried without limit when it dies. */
    post(e, op, .id = victim);
    nap_up_to(30000);
    kill_peer();
    expect(e, IBV_WC_RETRY_EXC_ERR);
    free_endpoint(e);
}

CASE(peer_killed_while_opening_and_closing)
{
    outlive_victims(come_and_go_until_death, SEND);
}
