/* Generates the stream that stream.h describes. */
#include "stream.h"

#define ARENA_ORDER 20
#define ARENA ((size_t)1 << ARENA_ORDER)
#define MAX_BURST 32
#define MAX_INLINE 64

struct stream open_stream(void)
{
    struct stream s = {
        .e = connected(.depth = 8 * MAX_BURST, .max_inline = MAX_INLINE),
        .source = new_region(2 * ARENA),
        .model = malloc(ARENA),
        .random = test_seed(),
    };
    CHECK(s.model);
    blank(s.model, ARENA);
    fill(s.source.bytes, s.source.length, test_seed());
    s.arena = shared(new_region(ARENA));
    return s;
}

void drain(struct stream *s)
{
    for (; s->outstanding; s->outstanding--)
        expect_success(s->e);
}

static struct request next_write(struct stream *s)
{
    size_t length = random_length(&s->random, ARENA_ORDER);
    size_t from = random_below(&s->random, ARENA);
    /* Most writes start near the front, or the small ones would hardly ever overlap. */
    size_t to = (random_length(&s->random, ARENA_ORDER) - 1) % (ARENA - length + 1);
    bool inlined = random_below(&s->random, 2) && length <= MAX_INLINE;
    memcpy(s->model + to, s->source.bytes + from, length);
    return REQUEST(WRITE, .local = local(&s->source, from, length), .remote = remote(&s->arena, to),
                   .flags = inlined ? IBV_SEND_INLINE : 0);
}

void write_some(struct stream *s)
{
    struct request burst[MAX_BURST];
    size_t count = random_below(&s->random, 2) ? 1 : 1 + random_below(&s->random, MAX_BURST);
    bool one_doorbell = random_below(&s->random, 2);
    bool from_idle = random_below(&s->random, 3) == 0;
    for (size_t i = 0; i < count; i++)
        burst[i] = next_write(s);
    if (!parent)
        return;

    if (from_idle || s->outstanding > s->e->options.depth / 2)
        drain(s);
    size_t step = one_doorbell ? count : 1;
    for (size_t i = 0; i < count; i += step)
        post_batch(s->e, &burst[i], step);
    s->outstanding += count;
}

void read_back(struct stream *s)
{
    size_t piece = ARENA >> random_below(&s->random, 5);
    if (!parent)
        return;
    blank(s->arena.bytes, ARENA);
    for (size_t at = 0; at < ARENA; at += piece, s->outstanding++)
        post(s->e, READ, .local = local(&s->arena, at, piece), .remote = remote(&s->arena, at));
    drain(s);
    CHECK_SAME(s->arena.bytes, s->model, ARENA);
}
