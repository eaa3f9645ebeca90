/* When written bytes become visible, and in what order, to a target that does not help. */
#include "stream.h"

#include <sys/wait.h>
#include <unistd.h>

#define ROUNDS 60

/* The child watches a word outside the card, so it looks the moment that the parent knows. */
CASE(completed_write_is_in_memory)
{
    struct stream s = open_stream();
    for (unsigned round = 1; round <= ROUNDS; round++) {
        note("round %u", round);
        write_some(&s);
        drain(&s);
        if (parent)
            *shared_word = round;
        AWAIT(*shared_word == round);
        CHECK_ARENA(&s);
        barrier();
    }
}

static void write_a_lot(struct stream *s, unsigned round)
{
    note("round %u", round);
    for (unsigned i = 0; i <= round % 8; i++)
        write_some(s);
}

CASE(send_arrives_after_earlier_writes)
{
    struct stream s = open_stream();
    for (unsigned round = 1; round <= ROUNDS; round++) {
        write_a_lot(&s, round);
        if (parent)
            post(s.e, SEND, .id = round);
        else
            post_receive(s.e, round, (struct ibv_sge){0});
        s.outstanding++;
        drain(&s);
        CHECK_ARENA(&s);
        barrier();
    }
}

/* The child spins on its memory and makes no call, as ib_write_lat does. */
CASE(flag_lands_after_earlier_writes)
{
    struct stream s = open_stream();
    struct region flag = shared(new_region(1));
    for (unsigned round = 1; round <= ROUNDS; round++) {
        write_a_lot(&s, round);
        if (parent) {
            *flag.bytes = round;
            post(s.e, WRITE, .local = whole(&flag), .remote = remote(&flag, 0));
            s.outstanding++;
        }
        drain(&s);
        AWAIT(__atomic_load_n(flag.bytes, __ATOMIC_ACQUIRE) == round);
        CHECK_ARENA(&s);
        barrier();
    }
}

CASE(read_sees_earlier_writes)
{
    struct stream s = open_stream();
    for (unsigned round = 1; round <= ROUNDS; round++) {
        write_a_lot(&s, round);
        read_back(&s);
    }
    barrier();
    CHECK_ARENA(&s);
}

/* The child sleeps in the kernel from before the first request until after the last. */
CASE(target_makes_no_call)
{
    struct stream s = open_stream();
    struct region message = new_region(6 * MIB);
    if (parent)
        fill(message.bytes, message.length, 1);
    else
        post_receive(s.e, 0, whole(&message));
    barrier();
    for (unsigned round = 1; round <= 5; round++) {
        if (parent)
            linger();
        write_a_lot(&s, round);
        read_back(&s);
    }
    if (parent)
        perform(s.e, SEND, .local = whole(&message));
    barrier();
    CHECK_ARENA(&s);
    CHECK_FILLED(message.bytes, message.length, 1);
}

/* Runs in a fork of the child: its copy of the region must neither see nor cause a change. */
static _Noreturn void keep_a_private_copy(struct region *region, int go)
{
    char byte;
    CHECK_EQ(read(go, &byte, 1), 0);
    CHECK_BLANK(region->bytes, region->length);
    fill(region->bytes, region->length, 2);
    /* Not _exit: the device must also outlive the exit handlers of a fork. */
    exit(0);
}

CASE(private_memory_stays_private_across_fork)
{
    struct endpoint *e = connected();
    struct region region = shared(new_region(MIB));
    move_piece(e, WRITE, whole(&region), remote(&region, 0));

    int go[2], status;
    CHECK(!pipe(go));
    pid_t fork_of_child = parent ? -1 : fork();
    if (fork_of_child == 0) {
        close(go[1]);
        keep_a_private_copy(&region, go[0]);
    }
    if (parent)
        fill(region.bytes, region.length, 1);
    move_piece(e, WRITE, whole(&region), remote(&region, 0));
    if (parent) {
        blank(region.bytes, region.length);
    } else {
        close(go[1]);
        CHECK_EQ(waitpid(fork_of_child, &status, 0), fork_of_child);
        CHECK_EQ(status, 0);
    }
    move_piece(e, READ, whole(&region), remote(&region, 0));
    CHECK_FILLED(region.bytes, region.length, 1);
    check_connection(e);
}

CASE(connection_outlives_a_spawned_program)
{
    struct endpoint *e = connected();
    check_connection(e);
    CHECK_EQ(system("ibv_devinfo >/dev/null"), 0);
    check_connection(e);
}
