/* Programs that use threads, start other programs, and do as they like with descriptors. */
#include "loopback.h"

#include <fcntl.h>
#include <pthread.h>
#include <spawn.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

/* More than any case here opens. */
#define DESCRIPTORS 64

static void check_works(struct ibv_pd *pd)
{
    size_t length = 256 * KIB;
    struct region region = region_over(pd, malloc(length), length, FULL_ACCESS);
    CHECK_REACHES(pd, region.mr->rkey, region.bytes + PAGE);
    free_region(&region);
}

/* Leaves open only the standard streams and a new device. */
static void start_again(void)
{
    closefrom(3);
    default_pd = open_domain();
}

static void *open_use_and_close(void *rounds)
{
    for (size_t round = 0; round < (size_t)rounds; round++) {
        /* Not from the list of devices, whose lock in rdma-core a child would inherit held. */
        struct ibv_context *context = ibv_open_device(default_pd->context->device);
        CHECK(context);
        struct ibv_pd *pd = ibv_alloc_pd(context);
        check_works(pd);
        check_works(default_pd);
        close_domain(pd);
    }
    return NULL;
}

static void expect_clean_exit(pid_t child)
{
    int status;
    CHECK_EQ(waitpid(child, &status, 0), child);
    CHECK_EQ(status, 0);
}

SOLO_CASE(threads_open_and_close_devices)
{
    pthread_t threads[4];
    for (size_t i = 0; i < COUNT(threads); i++)
        CHECK(!pthread_create(&threads[i], NULL, open_use_and_close, (void *)8));
    for (size_t i = 0; i < COUNT(threads); i++)
        CHECK(!pthread_join(threads[i], NULL));
}

SOLO_CASE(children_of_a_busy_parent_open_their_own_device)
{
    pthread_t thread;
    CHECK(!pthread_create(&thread, NULL, open_use_and_close, (void *)16));
    for (int round = 0; round < 8; round++) {
        pid_t child = fork();
        if (!child) {
            /* What the child does to its copies is nothing to the parent. */
            if (round % 2)
                closefrom(3);
            check_works(default_pd = open_domain());
            exit(0);
        }
        expect_clean_exit(child);
    }
    CHECK(!pthread_join(thread, NULL));
    check_works(default_pd);
}

static struct ibv_dm *memory_holding(const char text[4])
{
    struct ibv_dm *memory = ibv_alloc_dm(default_pd->context, &(struct ibv_alloc_dm_attr){.length = 64});
    CHECK(memory && !ibv_memcpy_to_dm(memory, 0, text, 4));
    return memory;
}

static void check_and_free(struct ibv_dm *memory, const char text[4])
{
    char held[4];
    CHECK(!ibv_memcpy_from_dm(held, memory, 0, 4) && !memcmp(held, text, 4));
    CHECK_EQ(ibv_free_dm(memory), 0);
}

SOLO_CASE(an_inherited_device_gives_only_answers_and_memory)
{
    struct ibv_dm *parents = memory_holding("old");
    uint16_t lid = port_attributes().lid;
    pid_t child = fork();
    if (!child) {
        CHECK(device_attributes().max_qp && port_attributes().lid == lid);
        CHECK_REFUSED(ibv_alloc_pd(default_pd->context), EINVAL);
        struct ibv_dm *own = memory_holding("new");
        CHECK_EQ(ibv_free_dm(parents), EINVAL);
        check_and_free(own, "new");
        exit(0);
    }
    expect_clean_exit(child);
    check_and_free(parents, "old");
}

CASE(connection_outlives_every_way_to_run_a_command)
{
    struct endpoint *e = connected();
    CHECK_EQ(system("ibv_devinfo >/dev/null"), 0);
    check_connection(e);

    char line[64];
    FILE *output = popen("ls /sys/class/infiniband", "r");
    CHECK(fgets(line, sizeof line, output) && !strcmp(line, "mlx5_0\n") && !pclose(output));
    check_connection(e);

    pid_t child;
    CHECK(!posix_spawnp(&child, "true", NULL, NULL, (char *[]){"true", NULL}, environ));
    expect_clean_exit(child);
    if (!(child = vfork())) {
        closefrom(3);
        _exit(0);
    }
    expect_clean_exit(child);
    check_connection(e);
}

static void exec_again(const char *name, const char *variable)
{
    CHECK(!setenv(variable, "1", 1));
    execl("/proc/self/exe", "cases", name, NULL);
    fail(HERE, "cannot exec: %s", strerror(errno));
}

/* rdma-core then keeps registered pages from children, with `madvise`. */
SOLO_CASE(fork_safety_is_asked_for)
{
    if (!getenv("RDMAV_FORK_SAFE"))
        exec_again("fork_safety_is_asked_for", "RDMAV_FORK_SAFE");
    CHECK_EQ(ibv_fork_init(), 0);
    uint8_t *pages = map_pages(PAGE, PROT_READ | PROT_WRITE);
    struct region region = region_over(default_pd, pages, PAGE, FULL_ACCESS);
    pid_t child = fork();
    if (!child)
        _exit(0);
    expect_clean_exit(child);
    CHECK_REACHES(default_pd, region.mr->rkey, pages);
}

SOLO_CASE(exec_leaves_nothing_open)
{
    if (!getenv("EXECUTED")) {
        start_again();
        CHECK(ibv_create_comp_channel(default_pd->context));
        check_works(default_pd);
        exec_again("exec_leaves_nothing_open", "EXECUTED");
    }
    check_works(default_pd);
    close_domain(default_pd);
    for (int fd = 3; fd < DESCRIPTORS; fd++)
        CHECK_EQ(fcntl(fd, F_GETFD), -1);
}

/* ---- Descriptors ---- */

static void close_each(int first, int last)
{
    while (first <= last)
        close(first++);
}

static void close_with_close_range(int first, int last)
{
    CHECK(!close_range(first, last, 0));
}

static void close_with_syscall(int first, int last)
{
    CHECK(!syscall(SYS_close_range, first, last, 0));
}

static int witness_file(void)
{
    int fd = memfd_create("witness", 0);
    CHECK(fd >= 0);
    return fd;
}

static void duplicate_over(int first, int last)
{
    int witness = witness_file();
    for (int fd = first; fd <= last; fd++)
        CHECK_EQ(fd % 2 || fd == witness ? dup2(witness, fd) : syscall(SYS_dup3, witness, fd, 0), fd);
}

/* The program keeps the descriptors that rdma-core has shown it, and fills every gap with files. */
static void sweep(void (*dispose)(int first, int last))
{
    start_again();
    struct ibv_context *context = default_pd->context;
    struct ibv_comp_channel *channel = ibv_create_comp_channel(context);
    struct ibv_cq *cq = ibv_create_cq(context, 8, NULL, channel, 0);
    CHECK(cq);
    bool kept[4 * DESCRIPTORS] = {true, true, true, [DESCRIPTORS] = true};
    kept[context->cmd_fd] = kept[context->async_fd] = kept[channel->fd] = true;
    for (int fd = 3, first = 3; fd <= DESCRIPTORS; fd++) {
        if (kept[fd] && first < fd)
            dispose(first, fd - 1);
        first = kept[fd] ? fd + 1 : first;
    }
    while (witness_file() < DESCRIPTORS)
        continue;
    bool witness[COUNT(kept)];
    for (size_t fd = 3; fd < COUNT(kept); fd++)
        witness[fd] = fcntl(fd, F_GET_SEALS) == F_SEAL_SEAL;

    check_works(default_pd);
    struct endpoint *e = new_endpoint(.cq = cq, .depth = 4);
    connect_locally(e, e);
    CHECK(!ibv_req_notify_cq(cq, 0));
    perform(e, WRITE);
    void *unused;
    CHECK(!ibv_get_cq_event(channel, &cq, &unused));
    ibv_ack_cq_events(cq, 1);
    free_endpoint(e);
    CHECK(!ibv_destroy_cq(cq) && !ibv_destroy_comp_channel(channel));
    close_domain(default_pd);

    for (size_t fd = 3; fd < COUNT(kept); fd++) {
        struct stat status;
        note("descriptor %zu", fd);
        CHECK(witness[fd] ? !fstat(fd, &status) && !status.st_size : fstat(fd, &status));
    }
}

SOLO_CASE(closing_unknown_descriptors)
{
    sweep(close_each);
}

SOLO_CASE(closing_ranges_of_unknown_descriptors)
{
    sweep(close_with_close_range);
}

SOLO_CASE(closing_unknown_descriptors_through_syscall)
{
    sweep(close_with_syscall);
}

SOLO_CASE(duplicating_over_unknown_descriptors)
{
    sweep(duplicate_over);
}

SOLO_CASE(closing_every_descriptor_and_starting_again)
{
    check_works(default_pd);
    closefrom(3);
    for (int fd = 3; fd < DESCRIPTORS; fd++)
        CHECK_EQ(witness_file(), fd);
    check_works(default_pd = open_domain());
}
