/* What a case needs besides verbs: its peer process, checks, byte patterns and seeded chance.
 *
 * Both processes run the same case function and tell themselves apart by `parent`. Unless a case
 * says otherwise, the parent makes the requests and the child answers them. */
#pragma once

#include <errno.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#define KIB ((size_t)1 << 10)
#define MIB ((size_t)1 << 20)
#define PAGE (4 * KIB)
#define COUNT(array) (sizeof(array) / sizeof((array)[0]))

/* ---- Cases. Each must also be named in cases.rs. ---- */

/* Runs in two processes, forked before either opens the device. */
#define CASE(name) DEFINE_CASE(name, true)
/* Runs in one process. */
#define SOLO_CASE(name) DEFINE_CASE(name, false)

#define DEFINE_CASE(name, paired)                                                                  \
    static void case_##name(void);                                                                 \
    __attribute__((constructor)) static void add_##name(void)                                      \
    {                                                                                              \
        static struct test_case entry = {#name, case_##name, paired, NULL};                        \
        add_case(&entry);                                                                          \
    }                                                                                              \
    static void case_##name(void)

struct test_case {
    const char *name;
    void (*run)(void);
    bool paired;
    struct test_case *next;
};

void add_case(struct test_case *entry);

/* ---- The peer ---- */

extern bool parent;
/* A word shared with the first child, for when a socket would be too slow to expose a race. */
extern atomic_uint *shared_word;

void tell(const void *message, size_t length);
void hear(void *message, size_t length);
bool peer_has_spoken(void);
/* Trades `*value` for the peer's. */
#define swap(value) (tell(value, sizeof *(value)), hear(value, sizeof *(value)))
/* Sleeps in the kernel, making no verbs call, until the peer arrives too. */
void barrier(void);

/* For the parent only. `stop_peer` returns once every thread of the child has stopped. */
void stop_peer(void);
void continue_peer(void);
/* Leaves the child a zombie, as a parent that is busy polling would. */
void kill_peer(void);
/* Reaps a killed child and starts another at the top of the case. */
void replace_peer(void);

/* ---- Checks. A failed one ends both processes. ---- */

#define QUOTE_(text) #text
#define QUOTE(text) QUOTE_(text)
#define HERE __FILE__ ":" QUOTE(__LINE__)

_Noreturn void fail(const char *where, const char *format, ...)
    __attribute__((format(printf, 2, 3)));
/* Says which step of a loop is running, for the next failure's message. */
void note(const char *format, ...) __attribute__((format(printf, 1, 2)));

#define CHECK(condition)                                                                           \
    ((condition) ? (void)0 : fail(HERE, "%s is false (errno: %s)", #condition, strerror(errno)))
#define CHECK_EQ(actual, wanted) check_eq(HERE, #actual, (long long)(actual), (long long)(wanted))
/* For calls that return NULL and set errno. */
#define CHECK_REFUSED(call, wanted) (errno = 0, CHECK(!(call)), CHECK_EQ(errno, wanted))

void check_eq(const char *where, const char *what, long long actual, long long wanted);

/* Waits for `condition`, leaving the core to others, and fails if it seems to hang. */
#define AWAIT(condition) AWAIT_AT(HERE, condition)
#define AWAIT_AT(where, condition)                                                                 \
    for (double since_ = now(); !(condition);)                                                     \
    keep_waiting(where, #condition, since_)

double now(void);
void keep_waiting(const char *where, const char *what, double since);

/* ---- Bytes ---- */

/* Writes a pattern that depends on both `seed` and position, so that misplaced bytes show. */
void fill(uint8_t *bytes, size_t length, uint64_t seed);
/* Writes the pattern that stands for "nothing has landed here". */
void blank(uint8_t *bytes, size_t length);

#define CHECK_FILLED(bytes, length, seed) check_filled(HERE, bytes, length, seed)
#define CHECK_BLANK(bytes, length) check_blank(HERE, bytes, length)
#define CHECK_SAME(bytes, wanted, length) check_same(HERE, bytes, wanted, length)

void check_filled(const char *where, const uint8_t *bytes, size_t length, uint64_t seed);
void check_blank(const char *where, const uint8_t *bytes, size_t length);
void check_same(const char *where, const uint8_t *bytes, const uint8_t *wanted, size_t length);

/* Private anonymous pages, not yet touched. */
uint8_t *map_pages(size_t length, int protection);

/* ---- Chance ---- */

/* The same in both processes. UMLX5_TEST_SEED overrides it. */
uint64_t test_seed(void);
size_t random_below(uint64_t *state, size_t bound);
/* From 1 to 2^max_order, with every order of magnitude as likely as another. */
size_t random_length(uint64_t *state, unsigned max_order);
void nap_up_to(unsigned microseconds);
/* Gives something that must not happen the time to happen. */
void linger(void);
