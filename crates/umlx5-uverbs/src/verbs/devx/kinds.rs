//! The commands that a process may send, and the objects that each of them names.
//!
//! A new kind of object is one more [`Class`] and one more entry in [`KINDS`].

use umlx5_driver::Subject;
use umlx5_hw::command::{Command, CreateCqIn, CreateMkeyIn, GroupIn, PoolBox, QpIn};
use umlx5_hw::dc::DctBox;
use umlx5_hw::mkey::AccessMode;
use umlx5_hw::qp::{ReceiveKind, Service};
use umlx5_hw::signature::CreatePsvIn;
use umlx5_hw::user::{MAILBOX, SpotField};
use umlx5_hw::{Cqn, Qpn};
use zerocopy::FromBytes;

/// A space of numbers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Class {
    Pd,
    Xrcd,
    Page,
    Umem,
    Key,
    Cq,
    Qp,
    Pool,
    Target,
    Psv,
    /// A queue pair's place in a multicast group, which nothing else can name.
    Membership,
}

impl Class {
    pub(super) fn noun(self) -> &'static str {
        match self {
            Self::Pd => "protection domain",
            Self::Xrcd => "XRC domain",
            Self::Page => "doorbell page",
            Self::Umem => "user memory",
            Self::Cq => "completion queue",
            Self::Qp => "queue pair",
            Self::Pool => "receive pool",
            _ => "such object as",
        }
    }
}

/// An object, as a mailbox names it.
pub(crate) type Name = (Class, u32);

pub(super) struct Kind {
    pub(super) class: Class,
    pub(super) create: Command,
    /// The least size of that mailbox, which the next two can rely on.
    pub(super) size: usize,
    /// Where it names memory.
    pub(super) memory: fn(&[u8]) -> &'static [SpotField],
    /// What else it names. All must be the context's own, and stay until the object is destroyed.
    pub(super) parents: fn(&[u8]) -> Vec<Name>,
    pub(super) modify: &'static [Command],
    pub(super) query: &'static [Command],
    /// Run in this order.
    pub(super) destroy: &'static [Command],
    pub(super) events: Option<fn(u32) -> Subject>,
}

/// The commands that concern no object.
pub(super) const GENERAL: &[Command] =
    &[Command::QUERY_HCA_CAP, Command::QUERY_HCA_VPORT_CONTEXT, Command::QUERY_LAG, Command::NOP];

/// An object that is nothing but a number.
const fn plain(class: Class, create: Command, destroy: &'static [Command]) -> Kind {
    Kind {
        class,
        create,
        size: 16,
        memory: |_| &[],
        parents: |_| Vec::new(),
        modify: &[],
        query: &[],
        destroy,
        events: None,
    }
}

/// The start of a mailbox that is known to be long enough.
pub(super) fn view<T: FromBytes>(mailbox: &[u8]) -> T {
    T::read_from_prefix(mailbox).map_or_else(|_| T::new_zeroed(), |read| read.0)
}

pub(super) const KINDS: &[Kind] = &[
    plain(Class::Pd, Command::ALLOC_PD, &[Command::DEALLOC_PD]),
    plain(Class::Xrcd, Command::ALLOC_XRCD, &[Command::DEALLOC_XRCD]),
    Kind {
        size: size_of::<GroupIn>(),
        parents: |mailbox| vec![(Class::Qp, view::<GroupIn>(mailbox).qpn().0)],
        ..plain(Class::Membership, Command::ATTACH_TO_MCG, &[Command::DETACH_FROM_MCG])
    },
    Kind {
        size: MAILBOX,
        memory: key_memory,
        parents: |mailbox| vec![(Class::Pd, view::<CreateMkeyIn>(mailbox).context().pd().0)],
        query: &[Command::QUERY_MKEY],
        ..plain(Class::Key, Command::CREATE_MKEY, &[Command::DESTROY_MKEY])
    },
    Kind {
        size: MAILBOX,
        memory: |_| &[SpotField::CQ_RING, SpotField::CQ_RECORD],
        parents: |mailbox| vec![(Class::Page, view::<CreateCqIn>(mailbox).context().uar_page())],
        modify: &[Command::MODIFY_CQ],
        query: &[Command::QUERY_CQ],
        events: Some(|number| Subject::Cq(Cqn(number))),
        ..plain(Class::Cq, Command::CREATE_CQ, &[Command::DESTROY_CQ])
    },
    Kind {
        size: MAILBOX,
        memory: |_| &[SpotField::QP_RING, SpotField::QP_RECORD],
        parents: qp_parents,
        // Linux passes on none of the commands that drain a send queue.
        modify: &[
            Command::RST2INIT_QP,
            Command::INIT2INIT_QP,
            Command::INIT2RTR_QP,
            Command::RTR2RTS_QP,
            Command::RTS2RTS_QP,
            Command::SQERR2RTS_QP,
            Command::TO_ERROR_QP,
            Command::TO_RESET_QP,
        ],
        query: &[Command::QUERY_QP],
        events: Some(|number| Subject::Qp(Qpn(number))),
        ..plain(Class::Qp, Command::CREATE_QP, &[Command::DESTROY_QP])
    },
    Kind {
        size: MAILBOX,
        memory: |_| &[SpotField::POOL_RING, SpotField::POOL_RECORD],
        parents: |mailbox| vec![(Class::Pd, view::<PoolBox>(mailbox).context().pd().0)],
        modify: &[Command::MODIFY_RMP],
        query: &[Command::QUERY_RMP],
        events: Some(Subject::Srq),
        ..plain(Class::Pool, Command::CREATE_RMP, &[Command::DESTROY_RMP])
    },
    Kind {
        size: size_of::<DctBox>(),
        parents: |mailbox| {
            let context = view::<DctBox>(mailbox).context();
            vec![
                (Class::Pd, context.pd().0),
                (Class::Cq, context.cq().0),
                (Class::Pool, context.srq()),
            ]
        },
        modify: &[Command::DRAIN_DCT, Command::ARM_DCT],
        query: &[Command::QUERY_DCT],
        events: Some(|number| Subject::Qp(Qpn(number))),
        ..plain(Class::Target, Command::CREATE_DCT, &[Command::DRAIN_DCT, Command::DESTROY_DCT])
    },
    Kind {
        parents: |mailbox| vec![(Class::Pd, view::<CreatePsvIn>(mailbox).pd().0)],
        ..plain(Class::Psv, Command::CREATE_PSV, &[Command::DESTROY_PSV])
    },
];

/// An indirect key names only other keys, which the card checks when it is used.
fn key_memory(mailbox: &[u8]) -> &'static [SpotField] {
    let request: CreateMkeyIn = view(mailbox);
    let context = request.context();
    let indirect = matches!(context.access_mode(), AccessMode::KLM | AccessMode::KSM)
        && context.access_mode_high() == 0;
    if indirect && !request.umem_valid() { &[] } else { &[SpotField::KEY] }
}

fn qp_parents(mailbox: &[u8]) -> Vec<Name> {
    let context = view::<QpIn>(mailbox).context();
    let shares = context.receive_kind() == ReceiveKind::SHARED;
    let is_target = context.service() == Service::XRC && context.xrcd() != 0;
    let always = [
        (Class::Pd, context.pd().0),
        (Class::Page, context.uar_page()),
        (Class::Cq, context.send_cq().0),
        (Class::Cq, context.receive_cq().0),
    ];
    let pool = shares.then_some((Class::Pool, context.srq()));
    always
        .into_iter()
        .chain(pool)
        .chain(is_target.then_some((Class::Xrcd, context.xrcd())))
        .collect()
}
