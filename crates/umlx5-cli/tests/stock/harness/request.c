/* Posts requests and collects completions, through the classic or the extended calls. */
#include "verbs.h"

#include <poll.h>

static struct ibv_send_wr to_work_request(struct request *request, bool is_datagram)
{
    struct ibv_send_wr wr = {
        .wr_id = request->id,
        .opcode = request->op,
        .sg_list = request->list ? request->list : &request->local,
        .num_sge = request->list ? request->count : request->local.length != 0,
        .send_flags = request->flags | (request->unsignalled ? 0 : IBV_SEND_SIGNALED),
        .imm_data = htobe32(request->immediate),
        .wr.rdma = {request->remote.addr, request->remote.lkey},
        .qp_type.xrc.remote_srqn = request->srq,
    };
    if (is_datagram)
        wr.wr.ud = (typeof(wr.wr.ud)){request->to.ah, request->to.qpn, request->to.key};
    return wr;
}

static void build_extended(struct ibv_qp_ex *qp, const struct ibv_send_wr *wr)
{
    qp->wr_id = wr->wr_id;
    qp->wr_flags = wr->send_flags & ~IBV_SEND_INLINE;
    switch (wr->opcode) {
    case IBV_WR_SEND:
        ibv_wr_send(qp);
        break;
    case IBV_WR_SEND_WITH_IMM:
        ibv_wr_send_imm(qp, wr->imm_data);
        break;
    case IBV_WR_RDMA_WRITE:
        ibv_wr_rdma_write(qp, wr->wr.rdma.rkey, wr->wr.rdma.remote_addr);
        break;
    case IBV_WR_RDMA_WRITE_WITH_IMM:
        ibv_wr_rdma_write_imm(qp, wr->wr.rdma.rkey, wr->wr.rdma.remote_addr, wr->imm_data);
        break;
    case IBV_WR_RDMA_READ:
        ibv_wr_rdma_read(qp, wr->wr.rdma.rkey, wr->wr.rdma.remote_addr);
        break;
    default:
        fail(HERE, "opcode %d has no extended form here", wr->opcode);
    }
    if (wr->send_flags & IBV_SEND_INLINE)
        ibv_wr_set_inline_data(qp, (void *)wr->sg_list->addr, wr->sg_list->length);
    else
        ibv_wr_set_sge_list(qp, wr->num_sge, wr->sg_list);
}

void post_batch(struct endpoint *e, struct request *requests, size_t count)
{
    struct ibv_send_wr chain[count], *refused;
    for (size_t i = 0; i < count; i++) {
        chain[i] = to_work_request(&requests[i], e->options.type == IBV_QPT_UD);
        chain[i].next = i + 1 < count ? &chain[i + 1] : NULL;
    }
    if (!e->options.extended) {
        CHECK_EQ(ibv_post_send(e->qp, chain, &refused), 0);
        return;
    }
    struct ibv_qp_ex *qp = ibv_qp_to_qp_ex(e->qp);
    ibv_wr_start(qp);
    for (size_t i = 0; i < count; i++) {
        build_extended(qp, &chain[i]);
        struct destination to = requests[i].to.ah ? requests[i].to : e->usual_way;
        if (e->options.type == IBV_QPT_DRIVER)
            mlx5dv_wr_set_dc_addr(mlx5dv_qp_ex_from_ibv_qp_ex(qp), to.ah, to.qpn, to.key);
    }
    CHECK_EQ(ibv_wr_complete(qp), 0);
}

void post_receive_list(struct endpoint *e, uint64_t id, struct ibv_sge *list, int count)
{
    struct ibv_recv_wr wr = {.wr_id = id, .sg_list = list, .num_sge = count}, *refused;
    struct ibv_srq *srq = e->options.type == IBV_QPT_DRIVER ? e->options.srq : NULL;
    CHECK_EQ(srq ? ibv_post_srq_recv(srq, &wr, &refused) : ibv_post_recv(e->qp, &wr, &refused), 0);
}

void post_receive(struct endpoint *e, uint64_t id, struct ibv_sge buffer)
{
    post_receive_list(e, id, &buffer, buffer.length != 0);
}

static bool poll_extended(struct ibv_cq_ex *cq, struct ibv_wc *wc)
{
    int error = ibv_start_poll(cq, &(struct ibv_poll_cq_attr){0});
    if (error == ENOENT)
        return false;
    CHECK_EQ(error, 0);
    *wc = (struct ibv_wc){
        .wr_id = cq->wr_id,
        .status = cq->status,
        .qp_num = ibv_wc_read_qp_num(cq),
    };
    if (wc->status == IBV_WC_SUCCESS) {
        wc->opcode = ibv_wc_read_opcode(cq);
        wc->byte_len = ibv_wc_read_byte_len(cq);
        wc->wc_flags = ibv_wc_read_wc_flags(cq);
        wc->imm_data = ibv_wc_read_imm_data(cq);
    }
    ibv_end_poll(cq);
    return true;
}

bool poll_once(struct endpoint *e, struct ibv_wc *wc)
{
    if (e->cq_ex)
        return poll_extended(e->cq_ex, wc);
    int found = ibv_poll_cq(e->cq, 1, wc);
    CHECK(found >= 0);
    return found;
}

struct ibv_wc next_completion_at(const char *where, struct endpoint *e)
{
    struct ibv_wc completion;
    AWAIT_AT(where, poll_once(e, &completion));
    return completion;
}

struct ibv_wc expect_at(const char *where, struct endpoint *e, enum ibv_wc_status status)
{
    struct ibv_wc wc = next_completion_at(where, e);
    if (wc.status != status)
        fail(where, "request %lu ended with \"%s\", not \"%s\"", wc.wr_id,
             ibv_wc_status_str(wc.status), ibv_wc_status_str(status));
    return wc;
}

bool readable(int fd)
{
    return poll(&(struct pollfd){.fd = fd, .events = POLLIN}, 1, 0) == 1;
}

void expect_event_at(const char *where, enum ibv_event_type type, void *object)
{
    struct ibv_async_event event;
    AWAIT_AT(where, readable(default_pd->context->async_fd));
    CHECK_EQ(ibv_get_async_event(default_pd->context, &event), 0);
    if (event.event_type != type)
        fail(where, "the event is \"%s\", not \"%s\"", ibv_event_type_str(event.event_type),
             ibv_event_type_str(type));
    if ((void *)event.element.qp != object)
        fail(where, "the event is about another object");
    ibv_ack_async_event(&event);
}

bool is_source(enum ibv_wr_opcode op)
{
    return parent == (op != READ);
}

void move_piece(struct endpoint *e, enum ibv_wr_opcode op, struct ibv_sge mine,
                struct ibv_sge theirs)
{
    static const enum ibv_wc_opcode reported[] = {
        [SEND] = IBV_WC_SEND,
        [WRITE] = IBV_WC_RDMA_WRITE,
        [READ] = IBV_WC_RDMA_READ,
    };
    const uint64_t id = 0xfeed000000000000 + mine.length;
    if (!parent && op == SEND)
        post_receive(e, id, mine);
    barrier();
    if (parent)
        post(e, op, .local = mine, .remote = theirs, .id = id);
    if (parent || op == SEND) {
        struct ibv_wc wc = expect_success(e);
        CHECK_EQ(wc.wr_id, id);
        CHECK_EQ(wc.qp_num, e->qp->qp_num);
        CHECK_EQ(wc.opcode, parent ? reported[op] : IBV_WC_RECV);
        CHECK_EQ(wc.wc_flags, 0);
        if (!is_source(op))
            CHECK_EQ(wc.byte_len, mine.length);
    }
    barrier();
}

void check_connection(struct endpoint *e)
{
    static const enum ibv_wr_opcode ops[] = {SEND, WRITE, READ};
    struct region region = shared(new_region(3 * PAGE));
    for (size_t i = 0; i < COUNT(ops); i++) {
        if (is_source(ops[i]))
            fill(region.bytes, region.length, i);
        move_piece(e, ops[i], whole(&region), remote(&region, 0));
        CHECK_FILLED(region.bytes, region.length, i);
    }
    free_region(&region);
}
