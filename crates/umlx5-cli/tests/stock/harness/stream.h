/* A seeded stream of overlapping writes from the parent to the child.
 *
 * Both sides make the same calls and so keep the same model of what the child's memory must hold.
 * The stream mixes lone requests with bursts, and tiny with large, since the card may move each
 * kind in its own way. */
#pragma once

#include "verbs.h"

struct stream {
    struct endpoint *e;
    struct region source; /* Never changes. */
    struct region arena;  /* The child's is written; the parent's receives what is read back. */
    uint8_t *model;
    uint64_t random;
    unsigned outstanding;
};

struct stream open_stream(void);
/* Posts one write or many, and may return before they complete. */
void write_some(struct stream *s);
/* Waits for every completion. */
void drain(struct stream *s);
/* Has the parent read the arena behind its writes, and compare it with the model. */
void read_back(struct stream *s);
/* Has the child compare its arena with the model. */
#define CHECK_ARENA(s)                                                                             \
    (parent ? (void)0 : CHECK_SAME((s)->arena.bytes, (s)->model, (s)->arena.length))
