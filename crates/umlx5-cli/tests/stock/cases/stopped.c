/* A card serves writes and reads while its program is stopped, as under a debugger. */
#include "stream.h"

CASE(target_stopped_before_any_request)
{
    struct stream s = open_stream();
    if (parent)
        stop_peer();
    for (int round = 0; round < 40; round++) {
        note("round %d", round);
        write_some(&s);
        read_back(&s);
    }
    if (parent)
        continue_peer();
    barrier();
    linger();
    CHECK_ARENA(&s);
}

static void poll_until_told(struct endpoint *e)
{
    struct ibv_wc wc;
    AWAIT(poll_once(e, &wc) || peer_has_spoken());
}

/* The stop may catch the child halfway through copying a write. When it resumes, it must not
 * finish that copy over the newer bytes that landed meanwhile. */
static void stop_in_mid_stream(bool target_polls)
{
    struct stream s = open_stream();
    /* The child works out its model afterwards, so that it is serving when the stops come. */
    if (!parent && target_polls)
        poll_until_told(s.e);
    if (!parent)
        barrier();
    for (int round = 0; round < 60; round++) {
        note("round %d", round);
        for (int i = 0; i < 3; i++)
            write_some(&s);
        if (parent) {
            if (round % 2)
                nap_up_to(200);
            stop_peer();
        }
        for (int i = 0; i < 3; i++)
            write_some(&s);
        read_back(&s);
        if (parent) {
            continue_peer();
            nap_up_to(2000);
        }
        read_back(&s);
    }
    if (parent)
        barrier();
    CHECK_ARENA(&s);
}

CASE(sleeping_target_stopped_in_mid_stream)
{
    stop_in_mid_stream(false);
}

CASE(polling_target_stopped_in_mid_stream)
{
    stop_in_mid_stream(true);
}
