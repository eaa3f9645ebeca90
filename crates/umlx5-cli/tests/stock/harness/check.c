/* Failure reports, deadlines, byte patterns and seeded chance. */
#include "harness.h"

#include <inttypes.h>
#include <sched.h>
#include <stdarg.h>
#include <stdio.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

#define HANG_SECONDS 30
#define BLANK 0xee
#define GOLDEN_RATIO 0x9e3779b97f4a7c15

static _Thread_local char step[128];

void note(const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(step, sizeof step, format, arguments);
    va_end(arguments);
}

void fail(const char *where, const char *format, ...)
{
    char message[512];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(message, sizeof message, format, arguments);
    va_end(arguments);
    fprintf(stderr, "%s: %s [%s, seed %" PRIu64 "%s%s]\n", where, message,
            parent ? "parent" : "child", test_seed(), *step ? ", " : "", step);
    _exit(1);
}

void check_eq(const char *where, const char *what, long long actual, long long wanted)
{
    if (actual != wanted)
        fail(where, "%s is %lld, not %lld", what, actual, wanted);
}

double now(void)
{
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec / 1e9;
}

void keep_waiting(const char *where, const char *what, double since)
{
    if (now() - since > HANG_SECONDS)
        fail(where, "gave up waiting for %s", what);
    sched_yield();
}

static uint64_t scramble(uint64_t value)
{
    value = (value ^ value >> 32) * GOLDEN_RATIO;
    return (value ^ value >> 29) * GOLDEN_RATIO;
}

static uint8_t pattern(uint64_t seed, size_t position)
{
    return scramble((seed << 40) + position + 1) >> 56;
}

void fill(uint8_t *bytes, size_t length, uint64_t seed)
{
    for (size_t i = 0; i < length; i++)
        bytes[i] = pattern(seed, i);
}

void blank(uint8_t *bytes, size_t length)
{
    memset(bytes, BLANK, length);
}

static void check_byte(const char *where, const uint8_t *bytes, size_t i, size_t length,
                       uint8_t wanted)
{
    uint8_t actual = bytes[i];
    if (actual != wanted)
        fail(where, "byte %zu of %zu is %#x%s, not %#x%s", i, length, actual,
             actual == BLANK ? " (blank)" : "", wanted, wanted == BLANK ? " (blank)" : "");
}

void check_filled(const char *where, const uint8_t *bytes, size_t length, uint64_t seed)
{
    /* Backwards, since the end is what a transfer still in progress has not reached. */
    for (size_t i = length; i--;)
        check_byte(where, bytes, i, length, pattern(seed, i));
}

void check_blank(const char *where, const uint8_t *bytes, size_t length)
{
    for (size_t i = 0; i < length; i++)
        check_byte(where, bytes, i, length, BLANK);
}

void check_same(const char *where, const uint8_t *bytes, const uint8_t *wanted, size_t length)
{
    if (!memcmp(bytes, wanted, length))
        return;
    for (size_t i = 0; i < length; i++)
        check_byte(where, bytes, i, length, wanted[i]);
    fail(where, "the right bytes arrived late");
}

uint8_t *map_pages(size_t length, int protection)
{
    void *pages = mmap(NULL, length, protection, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    CHECK(pages != MAP_FAILED);
    return pages;
}

uint64_t test_seed(void)
{
    const char *text = getenv("UMLX5_TEST_SEED");
    return text ? strtoull(text, NULL, 0) : 1;
}

size_t random_below(uint64_t *state, size_t bound)
{
    *state += GOLDEN_RATIO;
    return (scramble(*state) >> 24) % bound;
}

size_t random_length(uint64_t *state, unsigned max_order)
{
    size_t order = random_below(state, max_order + 1);
    return 1 + random_below(state, (size_t)1 << order);
}

void nap_up_to(unsigned microseconds)
{
    static atomic_uint naps;
    uint64_t state = (test_seed() << 32) + naps++;
    usleep(random_below(&state, microseconds));
}

void linger(void)
{
    usleep(20000);
}
