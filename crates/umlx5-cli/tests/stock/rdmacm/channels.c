/* Event channels, ports, and the commands that librdmacm does not send today. */
#include "rdmacm/ids.h"

#include <fcntl.h>
#include <pthread.h>
#include <rdma/rdma_cma_abi.h>
#include <signal.h>
#include <sys/time.h>
#include <unistd.h>

static struct rdma_cm_id *with_an_event(void)
{
    struct rdma_cm_id *id = new_id(RDMA_PS_TCP);
    CHECK(!rdma_resolve_addr(id, NULL, at("127.0.0.1", 1), TIMEOUT_MS));
    return id;
}

SOLO_CASE(a_channel_is_readable_while_an_event_waits)
{
    int fd = channel()->fd;
    CHECK(!fcntl(fd, F_SETFL, O_NONBLOCK));
    CHECK_FAILS(rdma_get_cm_event(channel(), &(struct rdma_cm_event *){0}), EAGAIN);
    with_an_event();
    struct rdma_cm_id *doomed = with_an_event(), *moved = with_an_event();
    next_event(ADDR_RESOLVED, 0);
    discard(doomed);
    CHECK(readable(fd));

    struct rdma_event_channel *other = rdma_create_event_channel();
    CHECK(!rdma_migrate_id(moved, other));
    CHECK(!readable(fd) && readable(other->fd));
    CHECK(next_event_at(HERE, other, RDMA_CM_EVENT_ADDR_RESOLVED, 0).event.id == moved);
    CHECK(!readable(other->fd));
}

static void *wait_for_an_event(void *unused)
{
    rdma_get_cm_event(channel(), &(struct rdma_cm_event *){0});
    return unused;
}

static void ignore_signal(int signal)
{
    (void)signal;
}

SOLO_CASE(a_wait_can_be_interrupted_and_cancelled)
{
    channel();
    CHECK(!sigaction(SIGALRM, &(struct sigaction){.sa_handler = ignore_signal}, NULL));
    CHECK(!setitimer(ITIMER_REAL, &(struct itimerval){{0, 5000}, {0, 5000}}, NULL));
    CHECK_FAILS(rdma_get_cm_event(channel(), &(struct rdma_cm_event *){0}), EINTR);
    CHECK(!setitimer(ITIMER_REAL, &(struct itimerval){0}, NULL));

    pthread_t thread;
    void *result;
    CHECK(!pthread_create(&thread, NULL, wait_for_an_event, NULL));
    linger();
    CHECK(!pthread_cancel(thread) && !pthread_join(thread, &result));
    CHECK(result == PTHREAD_CANCELED);
}

static atomic_bool has_read, is_closing, has_failed;

/* Is still busy with one event when the channel is closed, and then asks for the next. */
static void *read_slowly(void *unused)
{
    next_event(ADDR_RESOLVED, 0);
    has_read = true;
    AWAIT(is_closing);
    for (double start = now(); now() - start < 0.001;)
        continue;
    wait_for_an_event(unused);
    has_failed = true;
    return unused;
}

SOLO_CASE(a_reader_outlives_its_channel)
{
    with_an_event();
    double start = now();
    CHECK(!pthread_create(&(pthread_t){0}, NULL, read_slowly, NULL));
    AWAIT(has_read);
    is_closing = true;
    CHECK(!close(channel()->fd));
    bool has_given_up = now() - start >= 0.1;
    linger();
    CHECK(!has_failed || has_given_up);
}

static void *close_when_cancelled(void *unused)
{
    int fd = channel()->fd;
    pthread_cancel(pthread_self());
    close(fd);
    return unused;
}

SOLO_CASE(a_cancelled_thread_may_close_a_channel)
{
    with_an_event();
    next_event(ADDR_RESOLVED, 0);
    pthread_t thread;
    void *result;
    CHECK(!pthread_create(&thread, NULL, close_when_cancelled, NULL));
    CHECK(!pthread_join(thread, &result) && result == PTHREAD_CANCELED);
}

SOLO_CASE(closing_a_channel_ends_what_is_on_it)
{
    struct rdma_event_channel *other = rdma_create_event_channel();
    CHECK(!rdma_migrate_id(listen_at(at("0.0.0.0", SERVICE_PORT)), other));
    requesting(at("127.0.0.1", SERVICE_PORT));
    AWAIT(readable(other->fd));
    rdma_destroy_event_channel(other);
    next_event(REJECTED, REFUSED_BY_PROGRAM);

    struct rdma_cm_id *listener = listen_at(at("0.0.0.0", SERVICE_PORT));
    requesting(at("127.0.0.1", SERVICE_PORT));
    AWAIT(readable(channel()->fd));
    discard(listener);
    next_event(REJECTED, REFUSED_BY_PROGRAM);
}

static struct rdma_cm_id *with_option(int option)
{
    struct rdma_cm_id *id = new_id(RDMA_PS_TCP);
    CHECK(!rdma_set_option(id, RDMA_OPTION_ID, option, &(int){1}, sizeof(int)));
    return id;
}

CASE(ports_are_shared_as_in_linux)
{
    if (!parent) {
        listen_at(at("127.0.0.1", 5000));
        CHECK(!rdma_bind_addr(with_option(RDMA_OPTION_ID_REUSEADDR), at("127.0.0.1", 5001)));
    }
    barrier();
    if (!parent)
        return;
    struct rdma_cm_id *id = new_id(RDMA_PS_TCP);
    CHECK_FAILS(rdma_bind_addr(id, at("127.0.0.1", 5000)), EADDRINUSE);
    CHECK_FAILS(rdma_bind_addr(id, at("::", 5000)), EADDRNOTAVAIL);
    CHECK_FAILS(rdma_bind_addr(id, at("192.0.2.1", 5002)), EADDRNOTAVAIL);
    CHECK_FAILS(rdma_bind_addr(id, at("127.0.0.1", 80)), EACCES);
    CHECK(!rdma_bind_addr(new_id(RDMA_PS_UDP), at("127.0.0.1", 5000)));
    CHECK(!rdma_bind_addr(with_option(RDMA_OPTION_ID_AFONLY), at("::", 5000)));

    CHECK_FAILS(rdma_bind_addr(id, at("127.0.0.1", 5001)), EADDRINUSE);
    struct rdma_cm_id *sharer = with_option(RDMA_OPTION_ID_REUSEADDR);
    CHECK(!rdma_bind_addr(sharer, at("127.0.0.1", 5001)));
    CHECK_FAILS(rdma_listen(sharer, 0), EADDRINUSE);

    CHECK(!rdma_listen(id, 0));
    CHECK(!id->verbs && ntohs(rdma_get_src_port(id)) >= 32768);
}

#define submit(command, number, room)                                                              \
    ((command).cmd = UCMA_CMD_##number, (command).in = sizeof(command) - 8, (command).out = room,  \
     write(channel()->fd, &(command), sizeof(command)) == sizeof(command) ? 0 : -1)

SOLO_CASE(older_and_malformed_commands)
{
    uint32_t id, group;
    struct ucma_abi_create_id create = {.uid = 1, .response = (uintptr_t)&id, .ps = RDMA_PS_UDP};
    CHECK_FAILS(submit(create, CREATE_ID, 3), ENOSPC);
    CHECK_FAILS(write(channel()->fd, &create, sizeof create - 1), EINVAL);
    CHECK_FAILS(submit(create, GET_OPTION, 4), ENOSYS);
    CHECK(!submit(create, CREATE_ID, 4));

    struct ucma_abi_bind_ip bind = {.id = id + 1};
    memcpy(&bind.addr, at("::1", 5000), sizeof bind.addr);
    CHECK_FAILS(submit(bind, BIND_IP, 0), ENOENT);
    bind.id = id;
    CHECK(!submit(bind, BIND_IP, 0));
    struct ucma_abi_resolve_ip resolve = {.id = id, .dst_addr = bind.addr};
    CHECK(!submit(resolve, RESOLVE_IP, 0));
    struct ucma_abi_join_ip_mcast join = {.response = (uintptr_t)&group, .uid = 2, .id = id};
    memcpy(&join.addr, at("ff02::9", 0), sizeof join.addr);
    CHECK(!submit(join, JOIN_IP_MCAST, 4));

    struct ucma_abi_event_resp event;
    struct ucma_abi_get_event get = {.response = (uintptr_t)&event};
    CHECK(!submit(get, GET_EVENT, sizeof event) && event.event == RDMA_CM_EVENT_ADDR_RESOLVED);
    CHECK(!submit(get, GET_EVENT, sizeof event) && event.event == RDMA_CM_EVENT_MULTICAST_JOIN);
    CHECK(event.uid == 2 && event.id == group && event.param.ud.ah_attr.grh.dgid[15] == 9);

    struct ib_path_data {
        uint32_t flags, reserved;
        struct ibv_path_record path;
    } path = {IBV_PATH_FLAG_GMP | IBV_PATH_FLAG_PRIMARY | IBV_PATH_FLAG_BIDIRECTIONAL, 0,
              {.dlid = htons(7), .mtu = 0x80 | IBV_MTU_512}};
    struct ucma_abi_set_option option = {.optval = (uintptr_t)&path, .optlen = sizeof path,
                                         .id = id, .level = RDMA_OPTION_IB,
                                         .optname = RDMA_OPTION_IB_PATH};
    CHECK(!submit(option, SET_OPTION, 0));
    struct ucma_abi_query_route_resp route;
    struct ucma_abi_query query = {.response = (uintptr_t)&route, .id = id};
    CHECK(!submit(query, QUERY_ROUTE, sizeof route));
    CHECK(route.node_guid == device_attributes().node_guid && route.num_paths == 1);
    CHECK(route.ib_route[0].dlid == htons(7) && route.ib_route[0].mtu == IBV_MTU_512);
    CHECK(!memcmp(&route.src_addr, &bind.addr, sizeof bind.addr));
}
