/* Probes that start with no device open: the machine's own costs, and umlx5's footprint. */
#include "probe.h"

#include <fcntl.h>
#include <infiniband/verbs.h>
#include <netinet/in.h>
#include <netinet/udp.h>
#include <pthread.h>
#include <signal.h>
#include <spawn.h>
#include <stdatomic.h>
#include <sys/prctl.h>
#include <sys/stat.h>
#include <sys/uio.h>
#include <sys/wait.h>
#include <unistd.h>

#define WARM_UP 2000
#define CROSSINGS 40000

static _Alignas(128) atomic_int ball;

static void take_turns(int first, int end)
{
    for (int turn = first; turn < end; turn += 2) {
        while (atomic_load_explicit(&ball, memory_order_acquire) != turn)
            ;
        atomic_store_explicit(&ball, turn + 1, memory_order_release);
    }
}

static void *take_odd_turns(void *unused)
{
    take_turns(1, WARM_UP + CROSSINGS);
    return unused;
}

/* The threads keep to different cores, but which ones is left to the scheduler, as it is for the
 * contenders. */
static void crossing(void)
{
    cpu_set_t here, others;
    CPU_ZERO(&here);
    CPU_SET(sched_getcpu(), &here);
    MUST(!sched_getaffinity(0, sizeof others, &others));
    CPU_XOR(&others, &others, &here);
    if (!CPU_COUNT(&others)) {
        fputs("the benchmark needs two cores\n", stderr);
        exit(1);
    }
    pthread_t partner;
    MUST(!pthread_create(&partner, NULL, take_odd_turns, NULL));
    MUST(!pthread_setaffinity_np(partner, sizeof others, &others));
    MUST(!sched_setaffinity(0, sizeof here, &here));

    take_turns(0, WARM_UP);
    double start = seconds_on(CLOCK_MONOTONIC);
    take_turns(WARM_UP, WARM_UP + CROSSINGS);
    report((seconds_on(CLOCK_MONOTONIC) - start) / CROSSINGS);
    pthread_join(partner, NULL);
}

static pid_t target;

static void write_a_word(void)
{
    static long word;
    struct iovec both = {&word, sizeof word};
    MUST(process_vm_writev(target, &both, 1, &both, 1, 0) == sizeof word);
}

static void vm_write(void)
{
    MUST((target = fork()) >= 0);
    if (!target) {
        prctl(PR_SET_PDEATHSIG, SIGKILL);
        for (;;)
            pause();
    }
    report_time_of(write_a_word);
    kill(target, SIGKILL);
}

static void *pages;
static size_t length;

static void lock_and_unlock(void)
{
    MUST(!mlock(pages, length) && !munlock(pages, length));
}

static void lock(void)
{
    length = wanted_length();
    pages = small_pages(length);
    report_time_of(lock_and_unlock);
}

/* Both ends go through a buffer of LENGTH bytes. What the receiver has no room for is lost. */
static void udp_stream(void)
{
    enum { PACKET = 4096, BATCH = 15 * PACKET };
    length = wanted_length();
    char *bytes = small_pages(length + 65536);
    struct sockaddr_in address = {.sin_family = AF_INET, .sin_addr.s_addr = htonl(INADDR_LOOPBACK)};
    int in = socket(AF_INET, SOCK_DGRAM, 0), out = socket(AF_INET, SOCK_DGRAM, 0);
    MUST(!setsockopt(in, SOL_SOCKET, SO_RCVBUF, &(int){4 << 20}, sizeof(int)));
    MUST(!setsockopt(in, SOL_UDP, UDP_GRO, &(int){1}, sizeof(int)));
    MUST(!setsockopt(out, SOL_UDP, UDP_SEGMENT, &(int){PACKET}, sizeof(int)));
    MUST(!bind(in, (void *)&address, sizeof address));
    MUST(!getsockname(in, (void *)&address, &(socklen_t){sizeof address}));
    MUST((target = fork()) >= 0);
    if (!target) {
        prctl(PR_SET_PDEATHSIG, SIGKILL);
        for (size_t sent = 0;; sent += BATCH)
            sendto(out, bytes + sent % length, BATCH, 0, (void *)&address, sizeof address);
    }
    MUST(recv(in, bytes, 65536, 0) > 0);
    size_t received = 0;
    double start = seconds_on(CLOCK_MONOTONIC), elapsed;
    while ((elapsed = seconds_on(CLOCK_MONOTONIC) - start) < 0.3) {
        ssize_t more = recv(in, bytes + received % length, 65536, MSG_DONTWAIT);
        received += more > 0 ? more : 0;
    }
    kill(target, SIGKILL);
    report(elapsed * length / received);
}

static void open_device(void)
{
    struct ibv_device **devices = ibv_get_device_list(NULL);
    MUST(devices && devices[0] && ibv_open_device(devices[0]));
}

static void open_time(void)
{
    double start = seconds_on(CLOCK_MONOTONIC);
    open_device();
    report(seconds_on(CLOCK_MONOTONIC) - start);
}

/* The number that follows `label` in one of this process's files under /proc. */
static long own_figure(const char *path, const char *label)
{
    char text[8192] = "";
    int file = open(path, O_RDONLY);
    MUST(file >= 0 && read(file, text, sizeof text - 1) > 0 && strstr(text, label));
    close(file);
    return atol(strstr(text, label) + strlen(label));
}

static long resident_bytes(void)
{
    return 1024 * own_figure("/proc/self/smaps_rollup", "\nRss:");
}

static void open_memory(void)
{
    long before = resident_bytes();
    open_device();
    /* Background work, such as filling the key cache, counts too. */
    usleep(50000);
    report(resident_bytes() - before);
}

static void unused_threads(void)
{
    report(own_figure("/proc/self/status", "\nThreads:") - 1);
}

static void call_what_is_hooked(void)
{
    void *volatile block = malloc(100);
    free(block);
    MUST(!munmap(mmap(NULL, 4096, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0), 4096));
    MUST(!close(open("/dev/null", O_RDONLY)));
    MUST(!stat("/dev/null", &(struct stat){0}));
}

static void unused_calls(void)
{
    report_time_of(call_what_is_hooked);
}

static void run_true(void)
{
    pid_t child;
    int status;
    MUST(!posix_spawn(&child, "/bin/true", NULL, NULL, (char *[]){"true", NULL}, environ));
    MUST(waitpid(child, &status, 0) == child && status == 0);
}

static void unused_start(void)
{
    report_time_of(run_true);
}

int main(int argc, char **argv)
{
    static const struct {
        const char *name;
        void (*run)(void);
    } probes[] = {
        {"crossing", crossing},
        {"process_vm_writev", vm_write},
        {"mlock", lock},
        {"udp_stream", udp_stream},
        {"open_time", open_time},
        {"open_memory", open_memory},
        {"unused_threads", unused_threads},
        {"unused_calls", unused_calls},
        {"unused_start", unused_start},
    };
    for (size_t i = 0; argc == 2 && i < sizeof probes / sizeof *probes; i++) {
        if (!strcmp(argv[1], probes[i].name)) {
            probes[i].run();
            return 0;
        }
    }
    fputs("no such probe\n", stderr);
    return 2;
}
