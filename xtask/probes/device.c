/* Probes of an open device, and checked transfers shaped like perftest's, on the tests' harness. */
#include "probe.h"
#include "verbs.h"

#include <unistd.h>

static void *pages;
static size_t pages_length;

static void register_and_deregister(void)
{
    CHECK_EQ(ibv_dereg_mr(region_over(default_pd, pages, pages_length, FULL_ACCESS).mr), 0);
}

SOLO_CASE(ibv_reg_mr)
{
    pages_length = wanted_length();
    pages = small_pages(pages_length);
    report_time_of(register_and_deregister);
}

CASE(idle_cpu)
{
    check_connection(connected());
    usleep(100000);
    double start = now(), busy = seconds_on(CLOCK_PROCESS_CPUTIME_ID);
    usleep(400000);
    if (parent)
        report((seconds_on(CLOCK_PROCESS_CPUTIME_ID) - busy) / (now() - start));
}

/* Keeps `window` requests in flight as perftest does, but gives each message a place of its own. */
static void move_and_check(enum ibv_wr_opcode op, size_t window)
{
    size_t length = wanted_length(), messages = length < 64 * KIB ? 1024 : 64 * MIB / length;
    /* perftest's latency tests put small writes and sends inline. */
    bool inlined = window == 1 && op != READ && length <= 200;
    struct endpoint *e = connected(.depth = messages, .max_inline = inlined ? length : 0);
    struct region region = new_region(messages * length);
    if (is_source(op))
        fill(region.bytes, region.length, 1);
    for (size_t i = 0; !parent && op == SEND && i < messages; i++)
        post_receive(e, i, local(&region, i * length, length));
    region = shared(region);

    for (size_t posted = 0, done = 0; done < messages && (parent || op == SEND); done++) {
        for (; parent && posted < messages && posted - done < window; posted++)
            post(e, op, .local = local(&region, posted * length, length), .id = posted,
                 .remote = remote(&region, posted * length),
                 .flags = inlined ? IBV_SEND_INLINE : 0);
        CHECK_EQ(expect_success(e).wr_id, done);
    }
    barrier();
    CHECK_FILLED(region.bytes, region.length, 1);
}

#define LIKE(program, op, window)                                                                  \
    CASE(like_##program)                                                                           \
    {                                                                                              \
        move_and_check(op, window);                                                                \
    }

LIKE(ib_write_bw, WRITE, 128)
LIKE(ib_read_bw, READ, 128)
LIKE(ib_send_bw, SEND, 128)
LIKE(ib_write_lat, WRITE, 1)
LIKE(ib_read_lat, READ, 1)
LIKE(ib_send_lat, SEND, 1)
