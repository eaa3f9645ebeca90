/* What the probes share. A probe takes its size from LENGTH and prints one figure. */
#pragma once

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>

#define MUST(condition) ((condition) ? (void)0 : (perror(#condition), exit(1)))

static inline double seconds_on(clockid_t clock)
{
    struct timespec time;
    clock_gettime(clock, &time);
    return time.tv_sec + time.tv_nsec / 1e9;
}

static inline void report(double figure)
{
    printf("%g\n", figure);
}

/* Reports the mean time of `operation` over a tenth of a second, after one untimed call. */
static inline void report_time_of(void (*operation)(void))
{
    operation();
    double start = seconds_on(CLOCK_MONOTONIC), elapsed = 0;
    long calls = 0;
    /* Growing batches keep the clock out of the figure. */
    for (long batch = 1; elapsed < 0.1; calls += batch, batch *= 2) {
        for (long i = 0; i < batch; i++)
            operation();
        elapsed = seconds_on(CLOCK_MONOTONIC) - start;
    }
    report(elapsed / calls);
}

static inline size_t wanted_length(void)
{
    const char *text = getenv("LENGTH");
    MUST(text);
    return strtoull(text, NULL, 0);
}

/* Resident heap memory on 4 KiB pages. */
static inline void *small_pages(size_t length)
{
    void *pages = aligned_alloc(4096, length);
    MUST(pages);
    /* This fails only on a kernel that has no huge pages to avoid. */
    madvise(pages, length, MADV_NOHUGEPAGE);
    return memset(pages, 1, length);
}
