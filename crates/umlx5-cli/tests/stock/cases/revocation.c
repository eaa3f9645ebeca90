/* Once ibv_dereg_mr or ibv_destroy_qp has returned, nothing more lands.
 *
 * In the hammering cases the child makes the requests, so that the parent can stop it. */
#include "verbs.h"

#define LENGTH (512 * KIB)

/* Writes until one fails, which must be with `status`. */
static void hammer(struct endpoint *e, struct region *region, int round, enum ibv_wc_status status)
{
    size_t length = round % 3 ? LENGTH : 8;
    int window = round % 2 ? 16 : 1;
    struct request write = REQUEST(WRITE, .local = local(region, 0, length),
                                   .remote = remote(region, 0));
    memset(region->bytes, 0, LENGTH);
    for (int i = 0; i < window; i++)
        post_batch(e, &write, 1);
    struct ibv_wc wc = expect_success(e);
    barrier();
    while (wc.status == IBV_WC_SUCCESS) {
        post_batch(e, &write, 1);
        wc = next_completion(e);
    }
    CHECK_EQ(wc.status, status);
}

enum cut { DEREGISTER, DESTROY };

static void cut_off(enum cut cut, bool stop, int round)
{
    note("round %d", round);
    struct endpoint *e = cut == DESTROY ? connected(IMPATIENT) : connected();
    struct region region = shared(new_region(LENGTH));
    if (parent) {
        barrier();
        nap_up_to(2000);
        if (stop)
            stop_peer();
        if (cut == DEREGISTER) {
            CHECK_EQ(ibv_dereg_mr(region.mr), 0);
        } else {
            CHECK_EQ(ibv_destroy_qp(e->qp), 0);
            e->qp = NULL;
        }
        /* The end first: a late copy reaches it last. */
        blank(region.bytes + LENGTH - PAGE, PAGE);
        blank(region.bytes, LENGTH - PAGE);
        if (stop)
            continue_peer();
    } else {
        hammer(e, &region, round, cut == DESTROY ? IBV_WC_RETRY_EXC_ERR : IBV_WC_REM_ACCESS_ERR);
    }
    barrier();
    if (parent)
        CHECK_BLANK(region.bytes, LENGTH);
    free_endpoint(e);
}

CASE(deregistering_under_a_hammering_peer)
{
    for (int round = 0; round < 48; round++)
        cut_off(DEREGISTER, false, round);
}

CASE(deregistering_under_a_stopped_peer)
{
    for (int round = 0; round < 48; round++)
        cut_off(DEREGISTER, true, round);
}

CASE(destroying_under_a_hammering_peer)
{
    for (int round = 0; round < 12; round++)
        cut_off(DESTROY, false, round);
}

CASE(destroying_under_a_stopped_peer)
{
    for (int round = 0; round < 12; round++)
        cut_off(DESTROY, true, round);
}

/* The requester's own memory is as safe: answers to its reads stop landing too. */
CASE(destroying_with_reads_in_flight)
{
    struct region region = shared(new_region(LENGTH));
    if (!parent)
        memset(region.bytes, 0, LENGTH);
    for (int round = 0; round < 24; round++) {
        note("round %d", round);
        struct endpoint *e = connected();
        if (parent) {
            for (int i = 0; i < 32; i++)
                post(e, READ, .local = whole(&region), .remote = remote(&region, 0));
            nap_up_to(300);
            free_endpoint(e);
            blank(region.bytes, LENGTH);
            nap_up_to(4000);
        }
        barrier();
        if (parent)
            CHECK_BLANK(region.bytes, LENGTH);
        else
            free_endpoint(e);
    }
}
