/* Mistakes that a card answers with a bare status. */
#include "said.h"

#include <infiniband/mlx5dv.h>
#include <stdarg.h>
#include <sys/mman.h>
#include <sys/wait.h>

static struct region region_of(struct ibv_pd *pd, size_t length, unsigned access)
{
    return region_over(pd, malloc(length), length, access);
}

/* The parent writes to the child's `target`. It learns only that it may not, and the child `why`. */
static void refused_write(struct ibv_sge target, const char *why)
{
    struct endpoint *e = connected();
    swap(&target);
    if (!parent) {
        expect_event(IBV_EVENT_QP_ACCESS_ERR, e->qp);
        struct ibv_sge ours = target;
        hear(&ours, sizeof ours);
        said_of(e, "it refused the peer's write of %u bytes at " ADDRESS " with rkey %#x, with "
                "IBV_EVENT_QP_ACCESS_ERR: remote key %#x: %s", ours.length, ours.addr, ours.lkey, ours.lkey, why);
        return;
    }
    struct region source = new_region(target.length);
    complete(e, IBV_WC_REM_ACCESS_ERR, WRITE, .local = whole(&source), .remote = target);
    tell(&target, sizeof target);
    said_of(e, "its write of %u bytes at " ADDRESS " with rkey %#x failed with IBV_WC_REM_ACCESS_ERR: the peer "
            "refused it: the key is not valid there for this range and this right", target.length, target.addr, target.lkey);
}

static char *text(const char *format, ...) __attribute__((format(printf, 1, 2)));
static char *text(const char *format, ...)
{
    char *result;
    va_list arguments;
    va_start(arguments, format);
    CHECK(vasprintf(&result, format, arguments) >= 0);
    va_end(arguments);
    return result;
}

static uint32_t number_of(struct ibv_pd *pd)
{
    struct mlx5dv_pd out = {0};
    CHECK_EQ(mlx5dv_init_obj(&(struct mlx5dv_obj){.pd = {pd, &out}}, MLX5DV_OBJ_PD), 0);
    return out.pdn;
}

CASE(write_past_the_end)
{
    struct region region = new_region(4000);
    struct ibv_sge target = {(uintptr_t)region.bytes, 4001, region.mr->rkey};
    refused_write(target, text("an access of 4001 bytes at %p ends 1 byte past the key, which covers 4000 bytes at %p",
                               region.bytes, region.bytes));
}

CASE(write_before_the_start)
{
    struct region region = new_region(4000);
    struct ibv_sge target = {(uintptr_t)region.bytes - 2, 8, region.mr->rkey};
    refused_write(target, text("an access of 8 bytes at " ADDRESS " starts 2 bytes before the key, which covers "
                               "4000 bytes at %p", target.addr, region.bytes));
}

static void release_too_early(struct region *region)
{
    CHECK_EQ(ibv_dereg_mr(region->mr), 0);
}

CASE(deregistered_key)
{
    struct region region = region_of(default_pd, PAGE, FULL_ACCESS);
    struct ibv_sge target = whole(&region);
    release_too_early(&region);
    refused_write(target, "it has been deregistered or invalidated");
}

CASE(rebound_window)
{
    struct region region = region_of(default_pd, PAGE, IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_MW_BIND);
    struct ibv_mw *window = ibv_alloc_mw(default_pd, IBV_MW_TYPE_1);
    CHECK(window);
    struct ibv_mw_bind bind = {0, IBV_SEND_SIGNALED, {region.mr, (uintptr_t)region.bytes, PAGE, REMOTE_ACCESS}};
    struct endpoint *e = connected();
    struct ibv_sge target = whole(&region);
    for (int round = 0; round < 2; round++) {
        target.lkey = window->rkey;
        CHECK_EQ(ibv_bind_mw(e->qp, window, &bind), 0);
        expect_success(e);
    }
    refused_write(target, text("it is out of date, and has been replaced by %#x", window->rkey));
}

CASE(key_of_another_domain)
{
    struct ibv_pd *other = ibv_alloc_pd(default_pd->context);
    struct region region = region_of(other, PAGE, FULL_ACCESS);
    refused_write(whole(&region), text("it belongs to protection domain %#x, and the queue pair to %#x",
                                       number_of(other), number_of(default_pd)));
}

CASE(key_without_the_right)
{
    struct region region = region_of(default_pd, PAGE, IBV_ACCESS_REMOTE_READ);
    refused_write(whole(&region), "it lacks the right REMOTE_WRITE");
}

static struct endpoint *looped(struct endpoint *e)
{
    connect_locally(e, e);
    return e;
}

SOLO_CASE(unknown_local_key)
{
    struct endpoint *e = looped(new_endpoint());
    complete(e, IBV_WC_LOC_PROT_ERR, SEND, .local = {0x1000, 1, 0xabcdef01});
    said_of(e, "its send of 1 byte failed with IBV_WC_LOC_PROT_ERR: local key 0xabcdef01: it has been "
               "destroyed, or was never this device's");
}

SOLO_CASE(unreliable_write_is_dropped)
{
    struct endpoint *e = looped(new_endpoint(.type = IBV_QPT_UC, .access = 0));
    struct region region = new_region(8);
    perform(e, WRITE, .local = whole(&region), .remote = whole(&region));
    said_of(e, "it dropped the peer's write of 8 bytes at %p with rkey %#x: the queue pair's access flags do not "
               "let its peer WRITE", region.bytes, region.mr->rkey);
}

CASE(short_receive_buffer)
{
    struct endpoint *e = connected();
    struct region region = new_region(100);
    if (parent) {
        complete(e, IBV_WC_REM_INV_REQ_ERR, SEND, .local = whole(&region));
        said_of(e, "its send of 100 bytes failed with IBV_WC_REM_INV_REQ_ERR: the peer refused it: its receive "
                   "buffer is too short, or its queue pair does not take such a request");
    } else {
        post_receive(e, 0, local(&region, 0, 64));
        expect(e, IBV_WC_LOC_LEN_ERR);
        said_of(e, "its receive failed with IBV_WC_LOC_LEN_ERR: a message of 100 bytes does not fit the 64 "
                   "bytes of its receive buffer");
    }
}

SOLO_CASE(missing_receive_buffer)
{
    struct endpoint *e = looped(new_endpoint(.rnr_retry = 2));
    complete(e, IBV_WC_RNR_RETRY_EXC_ERR, SEND);
    said_of(e, "its send of 0 bytes failed with IBV_WC_RNR_RETRY_EXC_ERR: queue pair %#x has no receive buffer "
               "posted, after 2 retries", e->qp->qp_num);
}

static void refused_change(struct endpoint *e, struct ibv_qp_attr *attr, int mask, const char *why)
{
    CHECK_EQ(ibv_modify_qp(e->qp, attr, mask), EINVAL);
    said("ibv_modify_qp on queue pair %#x failed with \"Invalid argument\": %s", e->qp->qp_num, why);
}

SOLO_CASE(wrong_attributes)
{
    struct endpoint *e = new_endpoint();
    struct ibv_qp_attr attr;
    refused_change(e, &attr, attributes_for(e, IBV_QPS_RTS, &attr), "a queue pair cannot go from RESET to RTS");
    move_to(e, IBV_QPS_INIT);
    int mask = attributes_for(e, IBV_QPS_RTR, &attr);
    refused_change(e, &attr, mask & ~(IBV_QP_PATH_MTU | IBV_QP_RQ_PSN),
                   "going from INIT to RTR needs IBV_QP_PATH_MTU | IBV_QP_RQ_PSN too");
    refused_change(e, &attr, mask | IBV_QP_SQ_PSN, "going from INIT to RTR does not take IBV_QP_SQ_PSN");
    attr.max_dest_rd_atomic = 200;
    refused_change(e, &attr, mask, text("max_dest_rd_atomic is 200, and the limit is %d", device_attributes().max_qp_rd_atom));
}

SOLO_CASE(refused_commands)
{
    void *page = map_pages(PAGE, PROT_READ);
    CHECK_REFUSED(ibv_reg_mr(default_pd, page, PAGE, FULL_ACCESS), EFAULT);
    said("ibv_reg_mr of 4096 bytes at %p failed with \"Bad address\": the memory at or after %p is not writable", page, page);
    new_region(1);
    CHECK_EQ(ibv_dealloc_pd(default_pd), EBUSY);
    said("ibv_dealloc_pd failed with \"Device or resource busy\": the protection domain is still in use");
    struct ibv_cq *cq = ibv_create_cq(default_pd->context, 1, NULL, NULL, 0);
    struct ibv_qp_init_attr raw = {.qp_type = IBV_QPT_RAW_PACKET, .send_cq = cq, .recv_cq = cq, .cap = {1, 1, 1, 1, 0}};
    CHECK_REFUSED(ibv_create_qp(default_pd, &raw), EOPNOTSUPP);
    said("ibv_create_qp failed with \"Operation not supported\": this transport is not supported");
}

SOLO_CASE(overrun)
{
    struct ibv_cq *cq = ibv_create_cq(default_pd->context, 3, NULL, NULL, 0);
    struct endpoint *e = new_endpoint(.cq = cq);
    connect_locally(e, new_endpoint());
    for (int i = 0; i < 5; i++)
        post(e, WRITE);
    expect_event(IBV_EVENT_CQ_ERR, cq);
    said_of(e, "it failed with IBV_EVENT_QP_FATAL: completion queue %#x overflowed: all its 4 entries were "
               "waiting to be polled", cq->handle);
}

static void unanswered(struct endpoint *e, const char *why)
{
    complete(e, IBV_WC_RETRY_EXC_ERR, SEND);
    said_of(e, "its send of 0 bytes failed with IBV_WC_RETRY_EXC_ERR: no answer after 2 retries: %s", why);
}

SOLO_CASE(mismatched_peers)
{
    enum { LID, PSN, QPN, STATE };
    for (int wrong = LID; wrong <= STATE; wrong++) {
        struct endpoint *a = new_endpoint(IMPATIENT), *b = new_endpoint();
        a->peer = b->address, b->peer = a->address;
        a->peer.lid += 6 * (wrong == LID);
        b->peer.psn -= wrong == PSN;
        b->peer.qpn += wrong == QPN;
        bring_up_to(a, IBV_QPS_RTS);
        bring_up_to(b, wrong == STATE ? IBV_QPS_INIT : IBV_QPS_RTS);
        const char *why[] = {
            "is at LID 1, but dlid is 7",
            text("has rq_psn %#x, but sq_psn here is %#x", b->peer.psn, a->address.psn),
            text("is connected to queue pair %#x", b->peer.qpn),
            "cannot receive: it is destroyed, in error or not yet in RTR, or its port is down",
        };
        unanswered(a, text("queue pair %#x of process %d %s", b->qp->qp_num, getpid(), why[wrong]));
    }
}

CASE(dead_peer)
{
    struct endpoint *e = connected(IMPATIENT);
    if (!parent)
        pause();
    kill_peer();
    CHECK(wait(NULL) > 0);
    unanswered(e, text("no process on this fabric has queue pair %#x: it has ended, or dest_qp_num is wrong", e->peer.qpn));
    exit(0);
}

SOLO_CASE(fifty_refusals)
{
    for (int i = 0; i < 50; i++)
        CHECK(!ibv_reg_mr(default_pd, NULL, 1, 0));
}
