//! The firmware: commands in, answers out. A refused command changes nothing.

mod offloads;
mod pool;
mod queues;
mod shared;
mod states;
mod user;

use umlx5_hw::caps::{
    ATOMIC_PAGE, AtomicCaps, GENERAL_PAGE, HOST_PAGE, PAGE_BYTES, PAGING_PAGE, PortContext,
};
use umlx5_hw::command::{Command, CreateMkeyIn, ObjectIn, ObjectOut, QueryPortIn, Status};
use umlx5_hw::layout::Layout;
use umlx5_hw::mkey::{AccessMode, OCTOWORD};
use umlx5_hw::qp::QpState;
use umlx5_hw::user::SpotField;
use umlx5_hw::{Mkey, Pdn};
use zerocopy::IntoBytes;

pub(crate) use user::UserMemory;

use crate::UmrFault;
use crate::engine::Engine;

/// Numbers have 24 bits, and the highest means "none".
const NUMBERS: u32 = 0xff_ffff;
const LAST_PAGE: u16 = 0x25 << 1;
const LOG_MAX_DOORBELL_PAGES: u8 = 16;

/// Why a command is refused.
#[derive(Debug, thiserror::Error)]
#[expect(missing_docs, reason = "the messages are the documentation")]
pub enum Refusal {
    #[error("the card has no such command")]
    Opcode,
    #[error("the mailbox has {found} bytes, and needs {needed}")]
    ShortInput { found: usize, needed: usize },
    #[error("the answer has room for {found} bytes, and needs {needed}")]
    ShortOutput { found: usize, needed: usize },
    #[error("there is no {0} {1:#x}")]
    Unknown(&'static str, u32),
    #[error("{0} {1:#x} is in use")]
    Busy(&'static str, u32),
    #[error("the card has room for {1} of {0}, and all are taken")]
    Exhausted(&'static str, usize),
    #[error("{field} is {value}, and the limit is {limit}")]
    Limit { field: &'static str, value: usize, limit: usize },
    #[error("the card does not support {0}")]
    Unsupported(&'static str),
    #[error("{0} is misplaced: queue memory must be contiguous and aligned")]
    Placement(&'static str),
    #[error("it does not apply to a queue pair in state {0:?}")]
    State(QpState),
    #[error("no device memory has been allocated at {0:#x}, or not that much")]
    NoDeviceMemory(usize),
    #[error("a user process may not have {0}")]
    Privileged(&'static str),
    #[error("{length} bytes at offset {offset} lie outside user memory {umem:#x}")]
    Outside { umem: u32, offset: usize, length: usize },
    #[error("user memory {0:#x} was registered without the right to write")]
    ReadOnly(u32),
    #[error("the user memory has been unmapped")]
    Unmapped,
    #[error("the key is impossible: {0}")]
    Key(#[from] UmrFault),
    #[error("the fault fail-command was injected")]
    Injected,
    #[error("the card is in internal error")]
    Dead,
    #[error(transparent)]
    Fabric(#[from] umlx5_fabric::Error),
}

impl Refusal {
    pub(crate) fn status(&self) -> Status {
        match self {
            Self::Opcode => Status::BAD_OPCODE,
            Self::ShortInput { .. } => Status::BAD_INPUT_LENGTH,
            Self::ShortOutput { .. } => Status::BAD_OUTPUT_LENGTH,
            Self::Unknown(..) | Self::NoDeviceMemory(_) | Self::Unmapped => Status::BAD_RESOURCE,
            Self::Busy(..) => Status::RESOURCE_BUSY,
            Self::Exhausted(..) | Self::Fabric(_) => Status::LIMIT_EXCEEDED,
            Self::Injected | Self::Dead => Status::INTERNAL_ERROR,
            Self::State(_) => Status::BAD_QP_STATE,
            Self::Limit { .. }
            | Self::Unsupported(_)
            | Self::Placement(_)
            | Self::Key(_)
            | Self::Privileged(_)
            | Self::Outside { .. }
            | Self::ReadOnly(_) => Status::BAD_PARAMETER,
        }
    }
}

/// Splits a mailbox into its fixed part and what follows.
fn parse<T: Layout>(input: &[u8]) -> Result<(&T, &[u8]), Refusal> {
    let short = Refusal::ShortInput { found: input.len(), needed: size_of::<T>() };
    T::ref_from_prefix(input).map_err(|_| short)
}

/// The first `needed` bytes of the answer.
fn room(output: &mut [u8], needed: usize) -> Result<&mut [u8], Refusal> {
    let found = output.len();
    output.get_mut(..needed).ok_or(Refusal::ShortOutput { found, needed })
}

fn at_most(
    field: &'static str,
    value: impl Into<usize>,
    limit: impl Into<usize>,
) -> Result<(), Refusal> {
    let (value, limit) = (value.into(), limit.into());
    if value <= limit { Ok(()) } else { Err(Refusal::Limit { field, value, limit }) }
}

fn one_more(objects: &'static str, count: usize, log_limit: u8) -> Result<(), Refusal> {
    if count < 1 << log_limit { Ok(()) } else { Err(Refusal::Exhausted(objects, 1 << log_limit)) }
}

fn unless(asked: bool, feature: &'static str) -> Result<(), Refusal> {
    if asked { Err(Refusal::Unsupported(feature)) } else { Ok(()) }
}

fn is_from_user(input: &[u8]) -> bool {
    parse::<ObjectIn>(input).is_ok_and(|(head, _)| head.uid() != 0)
}

/// The first number after `last` that is not taken. The limits leave most of them free.
pub(crate) fn next_free(last: &mut u32, is_taken: impl Fn(u32) -> bool) -> u32 {
    loop {
        *last = *last % (NUMBERS - 1) + 1;
        if !is_taken(*last) {
            return *last;
        }
    }
}

/// Objects that are nothing but a number.
#[derive(Default)]
pub(crate) struct Numbers {
    taken: std::collections::HashSet<u32>,
    last: u32,
}

impl Numbers {
    /// Numbers that other members' are unlikely to meet, below those of named XRC domains.
    pub(crate) fn apart_from_others(member: &umlx5_fabric::Member) -> Self {
        Self { last: u32::try_from(member.id().slot() << 12).unwrap_or(0), ..Self::default() }
    }

    fn allocate(&mut self, objects: &'static str, log_limit: u8) -> Result<u32, Refusal> {
        one_more(objects, self.taken.len(), log_limit)?;
        let number = next_free(&mut self.last, |number| self.taken.contains(&number));
        self.taken.insert(number);
        Ok(number)
    }

    fn check(&self, object: &'static str, number: u32) -> Result<(), Refusal> {
        if self.taken.contains(&number) { Ok(()) } else { Err(Refusal::Unknown(object, number)) }
    }

    fn free(&mut self, object: &'static str, number: u32) -> Result<(), Refusal> {
        self.check(object, number).map(|()| _ = self.taken.remove(&number))
    }
}

impl Engine {
    /// Runs a command. `output` is zeroed, which says success.
    pub(crate) fn execute(&mut self, input: &[u8], output: &mut [u8]) -> Result<(), Refusal> {
        let (head, _) = parse::<ObjectIn>(input)?;
        room(output, size_of::<ObjectOut>())?;
        if self.core.is_dead {
            return Err(Refusal::Dead);
        } else if let Some(injector) = &mut self.core.injector {
            injector.admit(head.command())?;
        }
        let caps = self.core.caps.general;
        let created = match head.command() {
            Command::ALLOC_PD => self.domains.allocate("protection domains", caps.log_max_pd())?,
            Command::ALLOC_UAR => {
                self.doorbell_pages.allocate("doorbell pages", LOG_MAX_DOORBELL_PAGES)?
            }
            Command::ALLOC_XRCD => self.xrc_domains.allocate("XRC domains", caps.log_max_xrcd())?,
            Command::CREATE_SRQ => self.create_srq(input, false)?,
            Command::CREATE_XRC_SRQ => self.create_srq(input, true)?,
            Command::CREATE_RMP => self.create_pool(input)?,
            Command::CREATE_UMEM => self.user.create(input, caps.log_max_umem())?,
            Command::CREATE_MKEY => self.create_key(input)?,
            Command::CREATE_CQ => self.create_cq(input)?.0,
            Command::CREATE_QP => self.create_qp(input)?.0,
            _ => return self.execute_on_existing(head, input, output),
        };
        ObjectOut::new().with_number(created).write_to_prefix(output).expect("checked above");
        Ok(())
    }

    fn execute_on_existing(
        &mut self,
        head: &ObjectIn,
        input: &[u8],
        output: &mut [u8],
    ) -> Result<(), Refusal> {
        let number = head.number();
        match head.command() {
            Command::QUERY_HCA_CAP => self.query_capabilities(head.op_mod(), output),
            Command::QUERY_HCA_VPORT_CONTEXT => query_port(&self.port_now(), input, output),
            // Zeros say that no ports are bonded.
            Command::NOP | Command::QUERY_LAG => Ok(()),
            Command::DESTROY_UMEM => self.user.destroy(number),
            Command::QUERY_MKEY => self.query_key(number, output),
            Command::QUERY_CQ => self.query_cq(number, output),
            Command::QUERY_RMP => self.query_pool(number, output),
            Command::MODIFY_RMP => self.modify_pool(parse(input)?.0),
            Command::DEALLOC_PD => self.domains.free("protection domain", number),
            Command::DEALLOC_UAR => self.doorbell_pages.free("doorbell page", number),
            Command::DESTROY_MKEY if self.core.keys.destroy(number) => Ok(()),
            Command::DESTROY_MKEY => Err(Refusal::Unknown("key", Mkey::new(number, 0).0)),
            Command::PAGE_FAULT_RESUME => self.resume(parse(input)?.0),
            Command::DESTROY_CQ => self.destroy_cq(number),
            Command::DESTROY_QP => self.destroy_qp(number),
            Command::QUERY_QP => self.query_qp(number, output),
            Command::TO_ERROR_QP => self.stop_qp(number, QpState::ERROR),
            Command::TO_RESET_QP => self.stop_qp(number, QpState::RESET),
            Command::RST2INIT_QP | Command::INIT2INIT_QP => self.modify_qp(input, QpState::INIT),
            Command::INIT2RTR_QP => self.modify_qp(input, QpState::READY_TO_RECEIVE),
            Command::RTR2RTS_QP
            | Command::RTS2RTS_QP
            | Command::SQD2RTS_QP
            | Command::SQERR2RTS_QP => self.modify_qp(input, QpState::READY_TO_SEND),
            Command::RTS2SQD_QP | Command::SQD2SQD_QP => self.modify_qp(input, QpState::DRAINED),
            Command::MODIFY_CQ => self.modify_cq(input),
            Command::DEALLOC_XRCD => self.xrc_domains.free("XRC domain", number),
            Command::DESTROY_SRQ | Command::DESTROY_XRC_SRQ | Command::DESTROY_RMP => {
                self.destroy_srq(number)
            }
            Command::QUERY_SRQ | Command::QUERY_XRC_SRQ => self.query_srq(number, output),
            Command::ARM_RQ | Command::ARM_XRC_SRQ => self.arm_srq(parse(input)?.0),
            Command::ATTACH_TO_MCG => self.attach(parse(input)?.0),
            Command::DETACH_FROM_MCG => self.detach(parse(input)?.0),
            Command::ALLOC_MEMIC => self.allocate_memory(parse(input)?.0, output),
            Command::DEALLOC_MEMIC => self.free_memory(parse(input)?.0),
            _ => self.execute_offload(head, input, output),
        }
    }

    fn query_capabilities(&self, op_mod: u16, output: &mut [u8]) -> Result<(), Refusal> {
        let atomics = AtomicCaps::new().with_host_order(1).with_operations(0b11).with_sizes(8);
        let paging = self.core.caps.paging();
        let page = match op_mod & !1 {
            PAGING_PAGE => paging.as_bytes(),
            ATOMIC_PAGE if self.core.caps.general.atomic() => atomics.as_bytes(),
            GENERAL_PAGE => self.core.caps.general.as_bytes(),
            HOST_PAGE => self.core.caps.host.as_bytes(),
            // Each of the other pages that ConnectX has says that the card does none of it.
            page if page <= LAST_PAGE => &[],
            _ => return Err(Refusal::Unsupported("this page of capabilities")),
        };
        // As with the firmware, a short answer gets as much of the page as it holds.
        let body = output.iter_mut().skip(size_of::<ObjectOut>()).take(PAGE_BYTES);
        body.zip(page).for_each(|(to, from)| *to = *from);
        Ok(())
    }

    fn port_now(&self) -> PortContext {
        const DOWN: u8 = 1;
        const POLLING: u8 = 2;
        let port = *self.core.port;
        if self.core.is_cut_off { port.with_state(DOWN).with_physical_state(POLLING) } else { port }
    }

    fn check_domain(&self, pd: Pdn) -> Result<(), Refusal> {
        self.domains.check("protection domain", pd.0)
    }

    fn create_key(&mut self, input: &[u8]) -> Result<u32, Refusal> {
        let (request, rest) = parse::<CreateMkeyIn>(input)?;
        let (context, caps) = (request.context(), self.core.caps.general);
        let table_bytes = request.table_octowords() * OCTOWORD;
        let needed = size_of::<CreateMkeyIn>() + table_bytes;
        let table =
            rest.get(..table_bytes).ok_or(Refusal::ShortInput { found: input.len(), needed })?;

        self.check_domain(context.pd())?;
        if request.paged() && is_from_user(input) {
            return Err(Refusal::Privileged("a key that is paged on demand"));
        }
        let spot = SpotField::KEY.read(input);
        let own = spot.map(|spot| self.user.key(request, spot)).transpose()?;
        let (context, table) = own.as_ref().map_or((context, table), |own| (own.0, &own.1));
        if context.is_in_device_memory() {
            unless(
                context.umr_enabled() || context.length64(),
                "rewriting a key of device memory",
            )?;
            self.check_device_memory(context.start(), context.length())?;
        } else {
            unless(context.access_mode_high() != 0, "this access mode")?;
        }
        self.check_signatures(&context)?;
        if context.access_mode() == AccessMode::KLM {
            at_most(
                "the list's length",
                context.table_octowords(),
                1_usize << caps.log_max_klm_list_size(),
            )?;
        }
        one_more("keys", self.core.keys.count(), caps.log_max_mkey())?;
        self.core.keys.create(&context, table)
    }

    fn query_key(&self, index: u32, output: &mut [u8]) -> Result<(), Refusal> {
        let context = self.core.keys.context(index).ok_or(Refusal::Unknown("key", index << 8))?;
        let answer = CreateMkeyIn::new().with_context(context);
        room(output, size_of_val(&answer))?.copy_from_slice(answer.as_bytes());
        Ok(())
    }
}

fn query_port(context: &PortContext, input: &[u8], output: &mut [u8]) -> Result<(), Refusal> {
    let port = parse::<QueryPortIn>(input)?.0.port();
    // A card with one port takes zero for it.
    at_most("the port", port, 1_u8)?;
    let answer = room(output, size_of::<ObjectOut>() + size_of_val(context))?;
    answer[size_of::<ObjectOut>()..].copy_from_slice(context.as_bytes());
    Ok(())
}
