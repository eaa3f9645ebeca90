/* Picks the case, and starts, reaches and ends its peer.
 *
 *     cases --list
 *     cases NAME
 *     cases NAME SOCKET    a peer that has started afresh
 *
 * If PEER_WRAPPER is set, the peer is started by the shell under that command, as on another host.
 */
#include "verbs.h"

#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

bool parent = true;
atomic_uint *shared_word;

static struct test_case *cases, *chosen;
static int peer_socket = -1;
static volatile pid_t child;
static atomic_bool child_killed;

void add_case(struct test_case *entry)
{
    entry->next = cases;
    cases = entry;
}

void tell(const void *message, size_t length)
{
    CHECK_EQ(send(peer_socket, message, length, MSG_NOSIGNAL), length);
}

void hear(void *message, size_t length)
{
    CHECK_EQ(TEMP_FAILURE_RETRY(recv(peer_socket, message, length, 0)), length);
}

bool peer_has_spoken(void)
{
    return poll(&(struct pollfd){.fd = peer_socket, .events = POLLIN}, 1, 0) == 1;
}

void barrier(void)
{
    char token = 0;
    swap(&token);
}

static int wait_for_child(int options)
{
    int status;
    CHECK_EQ(TEMP_FAILURE_RETRY(waitpid(child, &status, options)), child);
    return status;
}

void stop_peer(void)
{
    CHECK(!kill(child, SIGSTOP));
    CHECK(WIFSTOPPED(wait_for_child(WUNTRACED)));
}

void continue_peer(void)
{
    CHECK(!kill(child, SIGCONT));
}

void kill_peer(void)
{
    child_killed = true;
    CHECK(!kill(child, SIGKILL));
}

/* Ends the case when the child fails, so that the parent does not sit out its deadline. */
static void on_child_exit(int signal, siginfo_t *info, void *context)
{
    (void)signal, (void)context;
    bool exited = info->si_code == CLD_EXITED;
    bool expected = exited ? info->si_status == 0 : child_killed && info->si_status == SIGKILL;
    if (info->si_pid != child || expected)
        return;
    dprintf(STDERR_FILENO, "the child ended with %s %d\n", exited ? "status" : "signal",
            info->si_status);
    _exit(1);
}

static void fork_peer(void)
{
    int ends[2];
    CHECK(!socketpair(AF_UNIX, SOCK_SEQPACKET, 0, ends));
    child = 0;
    child_killed = false;
    child = fork();
    CHECK(child >= 0);
    parent = child != 0;
    peer_socket = ends[parent];
    close(ends[!parent]);
    if (!parent)
        CHECK(!prctl(PR_SET_PDEATHSIG, SIGKILL));
}

static void start_afresh(void)
{
    char socket[16];
    snprintf(socket, sizeof socket, "%d", peer_socket);
    const char *self = realpath("/proc/self/exe", NULL);
    execl("/bin/sh", "sh", "-c", "exec $PEER_WRAPPER \"$@\"", "sh", self, chosen->name, socket, NULL);
    fail(HERE, "cannot start another peer: %s", strerror(errno));
}

void replace_peer(void)
{
    CHECK_EQ(wait_for_child(0), W_EXITCODE(0, SIGKILL));
    close(peer_socket);
    fork_peer();
    if (!parent)
        start_afresh();
}

static void start_peer(void)
{
    shared_word = mmap(NULL, PAGE, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    CHECK(shared_word != MAP_FAILED);
    struct sigaction action = {
        .sa_sigaction = on_child_exit,
        .sa_flags = SA_SIGINFO | SA_NOCLDSTOP | SA_RESTART,
    };
    CHECK(!sigaction(SIGCHLD, &action, NULL));
    fork_peer();
    if (!parent && getenv("PEER_WRAPPER"))
        start_afresh();
}

int main(int argc, char **argv)
{
    CHECK(argc == 2 || argc == 3);
    if (!strcmp(argv[1], "--list")) {
        for (struct test_case *entry = cases; entry; entry = entry->next)
            puts(entry->name);
        return 0;
    }

    for (chosen = cases; chosen && strcmp(chosen->name, argv[1]);)
        chosen = chosen->next;
    if (!chosen)
        fail(HERE, "no case is called %s", argv[1]);

    if (argc == 3) {
        parent = false;
        peer_socket = atoi(argv[2]);
    } else if (chosen->paired) {
        start_peer();
    }

    default_pd = open_domain();
    chosen->run();

    if (chosen->paired) {
        /* Neither side leaves while the other may still need an answer from its device. */
        barrier();
        if (parent)
            CHECK_EQ(wait_for_child(0), 0);
    }
    if (parent)
        printf("%s passed\n", chosen->name);
    return 0;
}
