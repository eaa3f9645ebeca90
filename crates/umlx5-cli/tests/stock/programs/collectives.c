/* An MPI job that checks its collectives, at sizes that go eagerly and by rendezvous. */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>

static int rank, ranks;

/* What `from` has for `to` at `index`. */
static long item(int from, int to, int index)
{
    return (from + 1) * 1000003L + to * 10007L + index;
}

static void check(const char *collective, int count, int index, long found, long wanted)
{
    if (found == wanted)
        return;
    fprintf(stderr, "%s of %d: rank %d has %ld at %d, not %ld\n", collective, count, rank, found,
            index, wanted);
    MPI_Abort(MPI_COMM_WORLD, 1);
}

static void try_collectives(int count)
{
    long *mine = malloc(sizeof *mine * count * ranks), *got = malloc(sizeof *got * count * ranks);
    for (int i = 0; i < count * ranks; i++)
        mine[i] = item(rank, i / count, i % count);

    MPI_Alltoall(mine, count, MPI_LONG, got, count, MPI_LONG, MPI_COMM_WORLD);
    for (int i = 0; i < count * ranks; i++)
        check("alltoall", count, i, got[i], item(i / count, rank, i % count));

    MPI_Allgather(mine, count, MPI_LONG, got, count, MPI_LONG, MPI_COMM_WORLD);
    for (int i = 0; i < count * ranks; i++)
        check("allgather", count, i, got[i], item(i / count, 0, i % count));

    MPI_Allreduce(mine, got, count, MPI_LONG, MPI_SUM, MPI_COMM_WORLD);
    for (int i = 0; i < count; i++) {
        long sum = 0;
        for (int from = 0; from < ranks; from++)
            sum += item(from, 0, i);
        check("allreduce", count, i, got[i], sum);
    }

    MPI_Bcast(mine, count, MPI_LONG, ranks - 1, MPI_COMM_WORLD);
    for (int i = 0; i < count; i++)
        check("bcast", count, i, mine[i], item(ranks - 1, 0, i));
    free(mine);
    free(got);
}

int main(int argc, char **argv)
{
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    for (int count = 1; count <= 1 << 18; count *= 64)
        try_collectives(count);
    MPI_Barrier(MPI_COMM_WORLD);
    if (!rank)
        printf("%d ranks agree\n", ranks);
    return MPI_Finalize();
}
