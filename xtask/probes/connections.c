/* Probes of connecting and of waking, each beside the kernel's own way. The parent asks and reports. */
#include "probe.h"
#include "rdmacm/ids.h"

#include <unistd.h>

/* Both processes do their part of `round` as often, after one untimed call. */
static void report_mean_of(void (*round)(void), int rounds, int operations_each)
{
    barrier();
    round();
    double start = now();
    for (int i = 0; i < rounds; i++)
        round();
    if (parent)
        report((now() - start) / rounds / operations_each);
}

static void bounce(void)
{
    char ball = 0;
    if (parent)
        tell(&ball, 1);
    hear(&ball, 1);
    if (!parent)
        tell(&ball, 1);
}

CASE(socket_wake)
{
    report_mean_of(bounce, 10000, 2);
}

static struct ibv_cq *cq;

static void connect_and_disconnect(void)
{
    struct rdma_cm_id *id = parent ? routed_to(RDMA_PS_TCP, SERVER) : accept_next(cq);
    if (parent) {
        equip(id, cq);
        CHECK(!rdma_connect(id, NULL));
        next_event(ESTABLISHED, 0);
        CHECK(!rdma_disconnect(id));
    }
    next_event(DISCONNECTED, 0);
    CHECK(parent || !rdma_disconnect(id));
    discard(id);
}

CASE(rdma_connect)
{
    struct rdma_cm_id *anchor = parent ? routed_to(RDMA_PS_TCP, SERVER) : listen_at(SERVER);
    CHECK(cq = ibv_create_cq(anchor->verbs, 16, NULL, NULL, 0));
    report_mean_of(connect_and_disconnect, 1000, 1);
}

static int listener;
static struct sockaddr_in server;

static void connect_and_close(void)
{
    int fd = parent ? socket(AF_INET, SOCK_STREAM, 0) : accept(listener, NULL, NULL);
    if (parent)
        CHECK(!connect(fd, (struct sockaddr *)&server, sizeof server) && !shutdown(fd, SHUT_WR));
    CHECK(!read(fd, &(char){0}, 1) && !close(fd));
}

CASE(tcp_connect)
{
    if (parent) {
        hear(&server, sizeof server);
    } else {
        listener = socket(AF_INET, SOCK_STREAM, 0);
        CHECK(!bind(listener, at("127.0.0.1", 0), sizeof server) && !listen(listener, 1));
        CHECK(!getsockname(listener, (struct sockaddr *)&server, &(socklen_t){sizeof server}));
        tell(&server, sizeof server);
    }
    report_mean_of(connect_and_close, 1000, 1);
}
