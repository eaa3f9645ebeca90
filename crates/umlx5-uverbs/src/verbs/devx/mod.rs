//! DEVX: firmware commands that the program writes itself.
//!
//! As in Linux's `devx.c`, only some commands pass, one on an object must name the object whose handle
//! comes with it, and memory can be named only as user memory. Firmware refuses a mailbox that names
//! another context's object, by the `uid` of both. That is done here, where the owners are known.

#![allow(unsafe_code)]

mod events;
mod kinds;
mod memory;
mod objects;

use std::sync::Arc;

use umlx5_driver::Error;
use umlx5_hw::CommandError;
use umlx5_hw::command::{Command, ModifyCqIn, ObjectIn, ObjectOut, Status};
use umlx5_hw::layout::Codes;
use umlx5_hw::signature::CreatePsvIn;
use umlx5_hw::user::SpotField;
use umlx5_nic::Refusal;
use zerocopy::IntoBytes;

use super::Outcome;
use super::device::COMPLETION_VECTORS;
use crate::abi::mlx5::attribute::*;
use crate::abi::mlx5::{method, object};
use crate::call::Call;
use crate::context::Context;
use crate::errno::{Failure, unless, valid};
pub(crate) use events::Channel;
use kinds::{Class, GENERAL, KINDS, Kind, Name, view};
pub(crate) use objects::Table;
use objects::{Hold, Object};

/// Each context has a card to itself, so one will do for all.
const UID: u16 = 1;
/// The bytes of `vhca_tunnel_id` in every mailbox.
const TUNNEL: std::ops::Range<usize> = 4..6;

pub(super) fn dispatch(context: &Context, call: &mut Call<'_>) -> Outcome {
    match (call.object, call.method) {
        (object::DEVX, method::DEVX_OTHER) => {
            exchange(call, &[], DEVX_OTHER_CMD_IN, DEVX_OTHER_CMD_OUT, |_, mailbox| {
                mailbox.choose(GENERAL.contains(&mailbox.head.command()).then_some(()))?;
                mailbox.send(context)
            })
        }
        (object::DEVX_OBJ, method::DEVX_OBJ_CREATE) => {
            let (input, output) = (DEVX_OBJ_CREATE_CMD_IN, DEVX_OBJ_CREATE_CMD_OUT);
            exchange(call, &[DEVX_OBJ_CREATE_HANDLE], input, output, |call, mailbox| {
                create(context, mailbox).map(|new| call.set_handle(DEVX_OBJ_CREATE_HANDLE, new))
            })
        }
        (object::DEVX_OBJ, method::DEVX_OBJ_MODIFY) => {
            let (input, output) = (DEVX_OBJ_MODIFY_CMD_IN, DEVX_OBJ_MODIFY_CMD_OUT);
            exchange(call, &[DEVX_OBJ_MODIFY_HANDLE], input, output, |call, mailbox| {
                on_object(context, call.handle(DEVX_OBJ_MODIFY_HANDLE)?, mailbox, |it| it.modify)
            })
        }
        (object::DEVX_OBJ, method::DEVX_OBJ_QUERY) => {
            let (input, output) = (DEVX_OBJ_QUERY_CMD_IN, DEVX_OBJ_QUERY_CMD_OUT);
            exchange(call, &[DEVX_OBJ_QUERY_HANDLE], input, output, |call, mailbox| {
                on_object(context, call.handle(DEVX_OBJ_QUERY_HANDLE)?, mailbox, |it| it.query)
            })
        }
        (object::DEVX_OBJ, method::DEVX_OBJ_DESTROY) => {
            context.objects().devx.destroy(call.handle(DEVX_OBJ_DESTROY_HANDLE)?, false)
        }
        (object::DEVX_UMEM, method::DEVX_UMEM_REG) => memory::register(context, call),
        (object::DEVX_UMEM, method::DEVX_UMEM_DEREG) => {
            context.objects().devx.destroy(call.handle(DEVX_UMEM_DEREG_HANDLE)?, true)
        }
        (object::DEVX, method::DEVX_QUERY_EQN) => {
            let vector: u32 = call.input(DEVX_QUERY_EQN_USER_VEC)?;
            valid(vector < COMPLETION_VECTORS, "the completion vector")?;
            call.output(DEVX_QUERY_EQN_DEV_EQN, &vector);
            Ok(())
        }
        (object::DEVX, method::DEVX_SUBSCRIBE_EVENT) => events::subscribe(context, call),
        (object::DEVX_ASYNC_EVENT_FD, method::DEVX_ASYNC_EVENT_FD_ALLOC) => events::open(call),
        _ => Err(Failure::Unsupported("this method")),
    }
}

/// A copy of a command, which the program cannot change once it has been checked, and its answer.
struct Mailbox {
    head: ObjectIn,
    input: Vec<u8>,
    output: Vec<u8>,
}

/// Lets `work` have the mailbox of a call. A refusal of the firmware's goes back in the answer.
fn exchange(
    call: &mut Call<'_>,
    others: &[u16],
    input: u16,
    output: u16,
    work: impl FnOnce(&mut Call<'_>, &mut Mailbox) -> Outcome,
) -> Outcome {
    call.accept(&[others, &[input, output]].concat())?;
    let head: ObjectIn = call.input(input).map_err(|_| Failure::Invalid("so short a mailbox"))?;
    valid(call.expect_output::<ObjectOut>(output).is_ok(), "so short an answer")?;
    valid(call.bytes(input)[TUNNEL] == [0; 2], "a command for another function")?;
    let (input, head) = (call.bytes(input).to_vec(), head.with_uid(UID));
    let mut mailbox = Mailbox { head, input, output: vec![0; call.room(output)] };
    mailbox.input[..size_of_val(&head)].copy_from_slice(head.as_bytes());
    match work(call, &mut mailbox) {
        Ok(()) => {
            call.output(output, &mailbox.output[..]);
            Ok(())
        }
        Err(Failure::Driver(Error::Command(error))) => {
            call.output(output, &ObjectOut::new().with_status(error.status));
            Err(Failure::Firmware(error))
        }
        Err(failure) => Err(failure),
    }
}

impl Mailbox {
    fn refuse(&self, status: Status, refusal: Refusal) -> Failure {
        let command = self.head.command();
        Error::from(CommandError { command, status, cause: Arc::new(refusal) }).into()
    }

    /// What was `found` for the command, if it may be sent this way.
    fn choose<T>(&self, found: Option<T>) -> Result<T, Failure> {
        let command = self.head.command();
        let exists = Command::C_VALUES.iter().any(|&(_, code)| code == u64::from(command.0))
            || [Command::RTS2SQD_QP, Command::SQD2SQD_QP].contains(&command);
        found.ok_or_else(|| match exists {
            true => Failure::Invalid("sending this command in this way"),
            false => self.refuse(Status::BAD_OPCODE, Refusal::Opcode),
        })
    }

    fn need(&self, needed: usize) -> Outcome {
        let found = self.input.len();
        let short = || self.refuse(Status::BAD_INPUT_LENGTH, Refusal::ShortInput { found, needed });
        if found < needed { Err(short()) } else { Ok(()) }
    }

    fn hold(&self, context: &Context, name: Name) -> Result<Hold, Failure> {
        let foreign = || Refusal::Unknown(name.0.noun(), name.1);
        context.objects().hold(name).ok_or_else(|| self.refuse(Status::BAD_RESOURCE, foreign()))
    }

    /// Makes `field` name user memory, whatever the program meant by it.
    fn hold_memory(&mut self, context: &Context, field: SpotField) -> Result<Hold, Failure> {
        field.enforce(&mut self.input);
        self.hold(context, (Class::Umem, field.read(&self.input).unwrap_or_default().umem))
    }

    fn send(&mut self, context: &Context) -> Outcome {
        // SAFETY: it names only the context's own objects, and memory only as user memory that is held.
        Ok(unsafe { context.device.pass(&self.input, &mut self.output) }?)
    }
}

/// Returns the handle of the new object.
fn create(context: &Context, mailbox: &mut Mailbox) -> Result<u32, Failure> {
    let kind = mailbox.choose(KINDS.iter().find(|kind| kind.create == mailbox.head.command()))?;
    mailbox.need(kind.size)?;
    let makes_one = kind.class != Class::Psv || view::<CreatePsvIn>(&mailbox.input).count() == 1;
    valid(makes_one, "making several PSVs as one object")?;
    let mut parents = Vec::new();
    for &field in (kind.memory)(&mailbox.input) {
        parents.push(mailbox.hold_memory(context, field)?);
    }
    for name in (kind.parents)(&mailbox.input) {
        parents.push(mailbox.hold(context, name)?);
    }
    mailbox.send(context)?;

    let number = match kind.class {
        Class::Psv => u32::from_be_bytes(view(&mailbox.output[size_of::<ObjectOut>()..])),
        _ => view::<ObjectOut>(&mailbox.output).number(),
    };
    let undo = |&command: &Command| match kind.class {
        // It has no number, and is undone by its own mailbox.
        Class::Membership => [&command.0.to_be_bytes(), &mailbox.input[2..]].concat(),
        _ => ObjectIn::new().with_command(command).with_number(number).as_bytes().to_vec(),
    };
    let undoing = kind.destroy.iter().map(undo).collect();
    let mut object = Object::new(&context.device, (kind.class, number), undoing, parents);
    let subscribers = object.subscribers.clone();
    let listener = Arc::new(move |event| subscribers.deliver(&event));
    object.subscription = kind.events.map(|about| context.device.listen(about(number), listener));
    Ok(context.objects().devx.insert(object))
}

/// Passes one of the `commands` of a kind, for the object of DEVX or of verbs that has `handle`.
fn on_object(
    context: &Context,
    handle: u32,
    mailbox: &mut Mailbox,
    commands: fn(&Kind) -> &[Command],
) -> Outcome {
    let (command, number) = (mailbox.head.command(), mailbox.head.number());
    let kind = mailbox.choose(KINDS.iter().find(|kind| commands(kind).contains(&command)))?;
    let objects = context.objects();
    let own = objects.devx.get(handle).cloned();
    let name = own.as_ref().map_or((kind.class, handle), |object| object.name);
    let held = objects.hold(name).filter(|_| name == (kind.class, number));
    let _held = held.ok_or(Failure::Invalid("naming another object than the handle's"))?;
    drop(objects);

    if command != Command::MODIFY_CQ || !view::<ModifyCqIn>(&mailbox.input).resize() {
        return mailbox.send(context);
    }
    unless(own.is_none(), "resizing a queue of verbs through DEVX")?;
    let ring = mailbox.hold_memory(context, SpotField::CQ_RING)?;
    mailbox.send(context)?;
    own.inspect(|cq| cq.adopt_ring(ring));
    Ok(())
}
