//! From the mailboxes of a kernel to those that a process may send.

#![allow(unsafe_code)]

use std::ops::Range;

use umlx5_hw::caps::{GENERAL_PAGE, HOST_PAGE};
use umlx5_hw::command::{
    ArmSrqIn, Command, CreateCqIn, CreateMkeyIn, GroupIn, ModifyCqIn, ObjectIn, ObjectOut, PoolBox,
    QpIn, QueryQpOut, SrqBox,
};
use umlx5_hw::mkey::AccessMode;
use umlx5_hw::qp::{RECORD_SIZE, Service};
use umlx5_hw::srq::{PoolContext, SrqContext};
use umlx5_hw::user::{MAILBOX, SpotField};
use umlx5_hw::{Dma, PAGE_SIZE};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::doorbell::Record;
use crate::library::Raw;
use crate::objects::{Class, Name, Object};
use crate::session::exchange;
use crate::{Card, Error, lock, states};

fn parse<T: FromBytes>(mailbox: &[u8]) -> Result<T, Error> {
    T::read_from_prefix(mailbox).map(|read| read.0).map_err(|_| Error::Short)
}

fn answer(output: &mut [u8], value: &(impl IntoBytes + Immutable)) -> Result<(), Error> {
    value.write_to_prefix(output).map_err(|_| Error::Short)
}

/// The pages that follow a mailbox, in which the ring starts at `page_offset`.
fn ring_pages(input: &[u8], page_offset: usize) -> Result<Range<usize>, Error> {
    let pages = input.get(MAILBOX..).ok_or(Error::Short)?.as_chunks().0;
    let first = pages.first().map_or(0, |page| usize::from_be_bytes(*page));
    match page_offset {
        0 => Ok(first..first + pages.len() * PAGE_SIZE),
        _ => Err(Error::Privileged("a ring that starts inside a page")),
    }
}

/// A queue that is to be made.
struct Queue<'a> {
    class: Class,
    mailbox: &'a mut [u8],
    ring: (SpotField, Range<usize>),
    record: (SpotField, usize),
    service: Service,
}

impl Card {
    /// # Safety
    /// As for [`umlx5_hw::Hca::execute`]. No other command on an object may run while it is destroyed.
    pub(crate) unsafe fn run(&self, input: &[u8], output: &mut [u8]) -> Result<(), Error> {
        let head: ObjectIn = parse(input)?;
        let (number, body) = (head.number(), size_of::<ObjectOut>());
        let body = output.get_mut(body..).ok_or(Error::Short)?;
        // SAFETY: passed on to the caller.
        let made = unsafe {
            match head.command() {
                Command::QUERY_HCA_CAP => {
                    return match head.op_mod() & !1 {
                        GENERAL_PAGE => answer(body, &self.identity.caps),
                        HOST_PAGE => answer(body, &self.identity.host),
                        _ => self.session.general(input, output),
                    };
                }
                Command::QUERY_HCA_VPORT_CONTEXT => {
                    return answer(body, &self.session.port_context(&self.identity)?);
                }
                Command::ALLOC_UAR => self.page.number(),
                Command::ALLOC_PD => {
                    let (pd, raw) = self.session.domain()?;
                    self.objects.insert((Class::Pd, pd.0), Object::new(raw));
                    pd.0
                }
                Command::CREATE_MKEY => self.create_key(input)?,
                Command::CREATE_CQ => self.create_cq(input)?,
                Command::CREATE_QP => self.create_qp(input)?,
                Command::CREATE_SRQ => self.create_pool(input)?,
                command => return self.run_on(number, command, input, output),
            }
        };
        answer(output, &ObjectOut::new().with_number(made))
    }

    unsafe fn run_on(
        &self,
        number: u32,
        command: Command,
        input: &[u8],
        output: &mut [u8],
    ) -> Result<(), Error> {
        let (qp, pool) = ((Class::Qp, number), (Class::Pool, number));
        match command {
            Command::DEALLOC_UAR => Ok(()),
            Command::DEALLOC_PD => self.objects.remove((Class::Pd, number), |pd| {
                // SAFETY: it is live, and is forgotten if this succeeds.
                Error::check("freeing a domain", unsafe {
                    (self.session.library.ibv_dealloc_pd)(pd.raw)
                })
            }),
            Command::DESTROY_MKEY => self.destroy((Class::Key, number)),
            Command::DESTROY_CQ => self.destroy((Class::Cq, number)),
            Command::DESTROY_QP => self.destroy(qp),
            Command::DESTROY_SRQ => self.destroy(pool),
            Command::MODIFY_CQ => self.modify_cq(input),
            Command::TO_ERROR_QP | Command::TO_RESET_QP => {
                self.modify(qp, &input[..size_of::<ObjectIn>()])
            }
            Command::RST2INIT_QP
            | Command::INIT2INIT_QP
            | Command::INIT2RTR_QP
            | Command::RTR2RTS_QP
            | Command::RTS2RTS_QP
            | Command::SQERR2RTS_QP => {
                let service = self.objects.get(qp)?.service;
                self.modify(qp, self.for_change(parse(input)?, service)?.as_bytes())
            }
            Command::QUERY_QP => {
                let context = self.query::<QueryQpOut>(qp, command)?.context();
                let global = context.path().global() || self.identity.caps.ethernet();
                let context = context.with_path(context.path().with_global(global));
                answer(output, &QueryQpOut::new().with_context(context))
            }
            Command::ARM_RQ => {
                let context = PoolContext::new().with_state(PoolContext::READY);
                let request = PoolBox::new()
                    .with_command(Command::MODIFY_RMP)
                    .with_number(number)
                    .with_current_state(PoolContext::READY)
                    .with_fields(1)
                    .with_context(context.with_limit(parse::<ArmSrqIn>(input)?.limit()));
                self.modify(pool, request.as_bytes())
            }
            Command::QUERY_SRQ => {
                let limit = self.query::<PoolBox>(pool, Command::QUERY_RMP)?.context().limit();
                answer(output, &SrqBox::new().with_context(SrqContext::new().with_limit(limit)))
            }
            Command::ATTACH_TO_MCG | Command::DETACH_FROM_MCG => self.on_group(parse(input)?),
            _ => Err(Error::Privileged("this command")),
        }
    }

    unsafe fn create(&self, mailbox: &[u8]) -> Result<(u32, Raw), Error> {
        let mut made = ObjectOut::new();
        // SAFETY: passed on to the caller.
        let raw = unsafe { self.session.create(mailbox, made.as_mut_bytes()) }?;
        Ok((made.number(), raw))
    }

    unsafe fn create_key(&self, input: &[u8]) -> Result<u32, Error> {
        let (request, mut mailbox) = (parse::<CreateMkeyIn>(input)?, input.to_vec());
        let context = request.context();
        if context.access_mode() != AccessMode::KLM || context.access_mode_high() != 0 {
            return Err(Error::Privileged("a key that names addresses"));
        }
        // libmlx5 gives a list no page size.
        answer(&mut mailbox, &request.with_context(context.with_page_shift(0)))?;
        // SAFETY: passed on to the caller.
        let (index, raw) = unsafe { self.create(&mailbox) }?;
        self.objects.insert((Class::Key, index), Object::new(raw));
        Ok(index)
    }

    unsafe fn create_cq(&self, input: &[u8]) -> Result<u32, Error> {
        let request: CreateCqIn = parse(input)?;
        let context = request.context().with_event_queue(self.event_queue);
        let mut request = request.with_context(context);
        let queue = Queue {
            class: Class::Cq,
            mailbox: request.as_mut_bytes(),
            ring: (SpotField::CQ_RING, ring_pages(input, context.page_offset())?),
            record: (SpotField::CQ_RECORD, context.record_address()),
            service: Service::default(),
        };
        // SAFETY: passed on to the caller.
        unsafe { self.create_queue(queue) }
    }

    unsafe fn create_qp(&self, input: &[u8]) -> Result<u32, Error> {
        let request: QpIn = parse(input)?;
        let context = request.context();
        let mut request = request.with_context(states::for_creation(context));
        let queue = Queue {
            class: Class::Qp,
            mailbox: request.as_mut_bytes(),
            ring: (SpotField::QP_RING, ring_pages(input, context.page_offset())?),
            record: (SpotField::QP_RECORD, context.record_address()),
            service: context.service(),
        };
        // SAFETY: passed on to the caller.
        unsafe { self.create_queue(queue) }
    }

    /// Firmware since ConnectX-4 has a shared receive queue only as a pool.
    unsafe fn create_pool(&self, input: &[u8]) -> Result<u32, Error> {
        let context = parse::<SrqBox>(input)?.context();
        let mut request =
            PoolBox::new().with_command(Command::CREATE_RMP).with_context(context.into());
        let queue = Queue {
            class: Class::Pool,
            mailbox: request.as_mut_bytes(),
            ring: (SpotField::POOL_RING, ring_pages(input, context.page_offset())?),
            record: (SpotField::POOL_RECORD, context.record_address()),
            service: Service::default(),
        };
        // SAFETY: passed on to the caller.
        unsafe { self.create_queue(queue) }
    }

    unsafe fn create_queue(&self, queue: Queue<'_>) -> Result<u32, Error> {
        let Queue { class, mailbox, ring, record, service } = queue;
        let record_bytes = record.1..record.1 + RECORD_SIZE;
        // A queue pair with no rings must still name some memory for them.
        let ring_bytes = if ring.1.is_empty() { record_bytes.clone() } else { ring.1 };
        let mut memory = Vec::new();
        for (field, bytes) in [(record.0, record_bytes), (ring.0, ring_bytes)] {
            let (umem, spot) = self.session.umem(bytes)?;
            field.write(mailbox, spot);
            memory.push(umem);
        }
        // SAFETY: the caller vouches for the ring and the record until the queue is destroyed.
        unsafe {
            let (number, raw) = self.create(mailbox)?;
            let record = Some(Record::new(Dma::new(record.1, RECORD_SIZE)));
            let object = Object { record, memory: memory.into(), service, ..Object::new(raw) };
            let (name, serial) = ((class, number), object.serial);
            self.objects.insert(name, object);
            let subscribed = self.events.subscribe(name, serial, raw);
            subscribed.inspect_err(|_| drop(self.destroy(name))).map(|()| number)
        }
    }

    fn destroy(&self, name: Name) -> Result<(), Error> {
        self.objects.remove(name, |object| {
            let mut groups = lock(&object.groups);
            groups.retain(|_, &mut membership| self.destroy_raw(membership).is_err());
            self.destroy_raw(object.raw)
        })
    }

    fn destroy_raw(&self, raw: Raw) -> Result<(), Error> {
        // SAFETY: it is live, and every caller forgets it if this succeeds.
        Error::check("destroying it", unsafe {
            (self.session.library.mlx5dv_devx_obj_destroy)(raw)
        })
    }

    fn modify(&self, name: Name, input: &[u8]) -> Result<(), Error> {
        let (modify, object) =
            (self.session.library.mlx5dv_devx_obj_modify, self.objects.get(name)?);
        // SAFETY: it is live, and the only memory that a change names is held by the object.
        unsafe { exchange(modify, object.raw, input, ObjectOut::new().as_mut_bytes()) }
    }

    fn query<T: FromBytes + IntoBytes>(&self, name: Name, command: Command) -> Result<T, Error> {
        let (query, object) = (self.session.library.mlx5dv_devx_obj_query, self.objects.get(name)?);
        let (request, mut found) =
            (ObjectIn::new().with_command(command).with_number(name.1), T::new_zeroed());
        // SAFETY: it is live, and a query names no memory.
        unsafe { exchange(query, object.raw, request.as_bytes(), found.as_mut_bytes()) }
            .map(|()| found)
    }

    fn modify_cq(&self, input: &[u8]) -> Result<(), Error> {
        let mut request: ModifyCqIn = parse(input)?;
        let name = (Class::Cq, request.cqn().0);
        if !request.resize() {
            return self.modify(name, request.as_bytes());
        }
        let (umem, spot) =
            self.session.umem(ring_pages(input, request.context().page_offset())?)?;
        SpotField::CQ_RING.write(request.as_mut_bytes(), spot);
        self.modify(name, request.as_bytes())?;
        lock(&self.objects.get(name)?.memory)[1] = umem;
        Ok(())
    }

    /// To Linux, being in a group is an object.
    fn on_group(&self, request: GroupIn) -> Result<(), Error> {
        let (qp, gid) = (self.objects.get((Class::Qp, request.qpn().0))?, request.gid());
        let mut groups = lock(&qp.groups);
        match (request.command(), groups.get(&gid)) {
            (Command::ATTACH_TO_MCG, Some(_)) => {}
            (Command::ATTACH_TO_MCG, None) => {
                // SAFETY: it names no memory.
                _ = groups.insert(gid, unsafe { self.create(request.as_bytes()) }?.1)
            }
            (_, Some(&membership)) => {
                self.destroy_raw(membership).map(|()| _ = groups.remove(&gid))?
            }
            (_, None) => return Err(Error::Unknown),
        }
        Ok(())
    }
}
