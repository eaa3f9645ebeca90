/* Datagrams, multicast and unreliable connections. */
#include "verbs.h"

#include <sys/wait.h>
#include <unistd.h>

#define GRH 40
#define GROUP_LID 0xc001
#define datagram_endpoint(...) connected(.type = IBV_QPT_UD, __VA_ARGS__)

static const union ibv_gid GROUP = {.raw = {0xff, 0x12, [15] = 7}};
static const union ibv_gid OTHER_GROUP = {.raw = {0xff, 0x12, [15] = 8}};

static struct ibv_ah *handle_for(uint16_t lid, const union ibv_gid *gid)
{
    struct ibv_ah_attr attr = {.dlid = lid, .sl = 3, .port_num = PORT, .is_global = gid != NULL};
    if (gid)
        attr.grh = (struct ibv_global_route){.dgid = *gid, .flow_label = 0xabcde, .hop_limit = 9};
    struct ibv_ah *ah = ibv_create_ah(default_pd, &attr);
    CHECK(ah);
    return ah;
}

static union ibv_gid own_gid(void)
{
    union ibv_gid gid;
    CHECK_EQ(ibv_query_gid(default_pd->context, PORT, 0, &gid), 0);
    return gid;
}

CASE(datagrams_of_every_size)
{
    struct endpoint *e = datagram_endpoint();
    struct region region = new_region(GRH + PAGE);
    union ibv_gid gid = own_gid();
    for (size_t length = 0, round = 0; length <= PAGE; length += 1 + length / 3, round++) {
        note("%zu bytes", length);
        bool global = round % 2;
        if (parent) {
            fill(region.bytes, length, round);
            barrier();
            perform(e, IBV_WR_SEND_WITH_IMM, .local = local(&region, 0, length), .immediate = round,
                    .to = {handle_for(e->peer.lid, global ? &gid : NULL), e->peer.qpn, QKEY});
            continue;
        }
        blank(region.bytes, region.length);
        post_receive(e, round, whole(&region));
        barrier();
        struct ibv_wc wc = expect_success(e);
        CHECK_EQ(wc.byte_len, GRH + length);
        CHECK_EQ(be32toh(wc.imm_data), round);
        CHECK(wc.src_qp == e->peer.qpn && wc.slid == e->peer.lid && wc.sl == 3);
        CHECK_EQ(wc.wc_flags, IBV_WC_WITH_IMM | (global ? IBV_WC_GRH : 0));
        CHECK_FILLED(region.bytes + GRH, length, round);
        struct ibv_grh *grh = (void *)region.bytes;
        if (global) {
            CHECK_EQ(be32toh(grh->version_tclass_flow), 0x600abcde);
            CHECK(grh->next_hdr == 0x1b && grh->hop_limit == 9);
            CHECK_SAME(grh->sgid.raw, gid.raw, sizeof gid);
        } else {
            CHECK_BLANK(region.bytes, GRH);
        }
    }
    barrier();
}

CASE(datagrams_that_nobody_wants_are_dropped)
{
    struct endpoint *e = datagram_endpoint();
    struct region region = new_region(PAGE);
    struct ibv_ah *ah = handle_for(e->peer.lid, NULL);
    struct ibv_sge word = local(&region, 0, 8);
    if (parent)
        perform(e, SEND, .local = word, .to = {ah, e->peer.qpn, QKEY});
    barrier();
    if (!parent) {
        expect_nothing(e);
        post_receive(e, 1, whole(&region));
    }
    barrier();
    if (parent) {
        perform(e, SEND, .local = word, .to = {ah, e->peer.qpn, QKEY + 1});
        perform(e, SEND, .local = word, .to = {ah, e->peer.qpn ^ 0x400000, QKEY});
        perform(e, SEND, .local = word, .to = {handle_for(77, NULL), e->peer.qpn, QKEY});
        /* The top bit asks for the queue pair's own Q_Key. */
        perform(e, SEND, .local = local(&region, 0, 9), .to = {ah, e->peer.qpn, 1u << 31});
    } else {
        CHECK_EQ(expect_success(e).byte_len, GRH + 9);
    }
    barrier();
}

SOLO_CASE(a_datagram_outlives_its_sender)
{
    struct endpoint *receiver = new_endpoint(.type = IBV_QPT_UD);
    bring_up_to(receiver, IBV_QPS_RTS);
    struct region region = new_region(PAGE);
    post_receive(receiver, 1, whole(&region));
    if (!fork()) {
        default_pd = open_domain();
        struct endpoint *sender = new_endpoint(.type = IBV_QPT_UD);
        bring_up_to(sender, IBV_QPS_RTS);
        struct address to = receiver->address;
        perform(sender, SEND, .to = {handle_for(to.lid, NULL), to.qpn, QKEY});
        _exit(0);
    }
    int status;
    CHECK(wait(&status) > 0 && status == 0);
    CHECK_EQ(expect_success(receiver).byte_len, GRH);
}

/* A card has sent them by then, so programs do not wait for completions that they never asked for. */
CASE(datagrams_leave_before_their_queue_pair_is_destroyed)
{
    struct endpoint *e = datagram_endpoint();
    struct region region = new_region(PAGE);
    for (int i = 0; !parent && i < 10; i++)
        post_receive(e, 0, whole(&region));
    barrier();
    if (parent) {
        struct destination to = {handle_for(e->peer.lid, NULL), e->peer.qpn, QKEY};
        for (int i = 0; i < 10; i++)
            post(e, SEND, .to = to, .unsignalled = true);
        free_endpoint(e);
    }
    for (int i = 0; !parent && i < 10; i++)
        expect_success(e);
}

CASE(a_stopped_receiver_holds_no_datagram_up)
{
    struct endpoint *e = datagram_endpoint();
    if (parent) {
        struct ibv_ah *ah = handle_for(e->peer.lid, NULL);
        stop_peer();
        for (int i = 0; i < 2000; i++)
            perform(e, SEND, .to = {ah, e->peer.qpn, QKEY});
        continue_peer();
    }
    barrier();
}

SOLO_CASE(a_failed_datagram_stops_only_the_send_queue)
{
    struct endpoint *e = new_endpoint(.type = IBV_QPT_UD);
    connect_locally(e, e);
    struct region region = new_region(2 * PAGE);
    struct destination self = {handle_for(e->address.lid, NULL), e->address.qpn, QKEY};
    post_receive(e, 7, whole(&region));
    complete(e, IBV_WC_LOC_LEN_ERR, SEND, .local = local(&region, 0, PAGE + 1), .to = self);
    complete(e, IBV_WC_WR_FLUSH_ERR, SEND, .to = self);
    CHECK_EQ(state_of(e), IBV_QPS_SQE);
    CHECK_EQ(ibv_modify_qp(e->qp, &(struct ibv_qp_attr){.qp_state = IBV_QPS_RTS}, IBV_QP_STATE), 0);
    post(e, SEND, .to = self, .unsignalled = true);
    CHECK_EQ(expect_success(e).wr_id, 7);

    post_receive(e, 8, local(&region, 0, GRH + 7));
    post(e, SEND, .local = local(&region, PAGE, 8), .to = self, .unsignalled = true);
    CHECK_EQ(expect(e, IBV_WC_LOC_LEN_ERR).wr_id, 8);
}

CASE(multicast_reaches_each_member_once)
{
    struct endpoint *members[] = {datagram_endpoint(), datagram_endpoint(), datagram_endpoint()};
    struct region region = new_region(4 * PAGE);
    for (size_t i = 0; i < COUNT(members); i++) {
        CHECK_EQ(ibv_attach_mcast(members[i]->qp, i ? &GROUP : &OTHER_GROUP, GROUP_LID), 0);
        for (int copy = 0; copy < 3; copy++)
            post_receive(members[i], i, local(&region, i * PAGE, PAGE));
    }
    CHECK_EQ(ibv_destroy_qp(members[1]->qp), EBUSY);
    CHECK_EQ(ibv_attach_mcast(members[1]->qp, &GROUP, 1), EINVAL);
    CHECK_EQ(ibv_detach_mcast(members[0]->qp, &GROUP, GROUP_LID), EINVAL);
    fill(region.bytes + 3 * PAGE, 100, 5);
    for (size_t left = 2; left; left--) {
        barrier();
        if (parent)
            perform(members[0], SEND, .local = local(&region, 3 * PAGE, 100),
                    .to = {handle_for(GROUP_LID, &GROUP), 0xffffff, QKEY});
        for (size_t i = 1; i <= left; i++) {
            CHECK_EQ(expect_success(members[i]).byte_len, GRH + 100);
            CHECK_FILLED(region.bytes + i * PAGE + GRH, 100, 5);
        }
        for (size_t i = 0; i < COUNT(members); i++)
            expect_nothing(members[i]);
        CHECK_EQ(ibv_detach_mcast(members[left]->qp, &GROUP, GROUP_LID), 0);
    }
    free_endpoint(members[1]);
}

CASE(unreliable_connections_carry_sends_and_writes)
{
    struct endpoint *e = connected(.type = IBV_QPT_UC, .access = IBV_ACCESS_REMOTE_WRITE);
    struct region region = shared(new_region(MIB));
    for (size_t length = 1, seed = 0; length <= MIB; length *= 4) {
        for (int i = 0; i < 2; i++, seed++) {
            if (parent)
                fill(region.bytes, length, seed);
            move_piece(e, i ? SEND : WRITE, local(&region, 0, length), remote(&region, 0));
            CHECK_FILLED(region.bytes, length, seed);
            barrier();
        }
    }
}

CASE(unreliable_connections_drop_in_silence)
{
    struct endpoint *e = connected(.type = IBV_QPT_UC, .access = IBV_ACCESS_REMOTE_WRITE);
    struct region region = shared(new_region(MIB));
    if (parent) {
        fill(region.bytes, MIB, 1);
        perform(e, SEND, .local = whole(&region));
        perform(e, WRITE, .local = whole(&region), .remote = remote(&region, 1));
    }
    barrier();
    if (!parent) {
        CHECK_BLANK(region.bytes, MIB);
        CHECK_EQ(state_of(e), IBV_QPS_RTS);
    }
    move_piece(e, SEND, whole(&region), remote(&region, 0));
    CHECK_FILLED(region.bytes, MIB, 1);
    if (!parent)
        free_endpoint(e);
    barrier();
    if (parent)
        perform(e, SEND, .local = whole(&region));
}
