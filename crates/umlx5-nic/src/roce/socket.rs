//! The UDP sockets of one member.
//!
//! Each member sends from a port of its own. Only one at a time holds port 4791, and passes on what
//! is for the others. When it dies or stops showing life, the first to notice takes the port over.
//! A stopped holder's socket stays bound, so the port is shared, and a filter picks the newest.

#![allow(unsafe_code)]

use std::net::{IpAddr, Ipv6Addr, SocketAddr};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::sync::Arc;
use std::time::Duration;
use std::{io, mem, ptr};

use libc::{SOL_IP, SOL_IPV6, SOL_SOCKET, SOL_UDP, c_int};
use rustix::event::{EventfdFlags, eventfd};
use rustix::net::addr::SocketAddrArg;
use rustix::net::{self, AddressFamily, SocketAddrAny, SocketFlags, SocketType};
use umlx5_fabric::{Duty, Member, Roster};
use umlx5_wire::roce::PORT;

use super::{AddressError, BATCH_PACKETS, Destination, Interface, Medium, Received};
use crate::PrivateFd;

/// What each socket asks for. The kernel grants no more than `net.core.rmem_max` and `wmem_max`.
const BUFFER: c_int = 4 << 20;

pub(super) fn mtu_of(interface: &str) -> io::Result<usize> {
    let socket =
        net::socket_with(AddressFamily::UNIX, SocketType::DGRAM, SocketFlags::CLOEXEC, None)?;
    // SAFETY: zeros make an `ifreq`, the request fills in its MTU, and the name keeps its terminator.
    unsafe {
        let mut request: libc::ifreq = mem::zeroed();
        let name = request.ifr_name.iter_mut().take(libc::IFNAMSIZ - 1);
        name.zip(interface.bytes()).for_each(|(to, from)| *to = from.cast_signed());
        check(libc::ioctl(socket.as_raw_fd(), libc::SIOCGIFMTU, &raw mut request).into())?;
        Ok(request.ifr_ifru.ifru_mtu.try_into().unwrap_or(0))
    }
}

fn check(result: i64) -> io::Result<usize> {
    result.try_into().map_err(|_| io::Error::last_os_error())
}

fn set<T>(socket: BorrowedFd<'_>, level: c_int, option: c_int, value: T) -> io::Result<()> {
    let (value, size) = ((&raw const value).cast(), size_of::<T>().try_into().unwrap_or(0));
    // SAFETY: the kernel reads a `T`, and anything that it points to lasts for the call.
    check(unsafe { libc::setsockopt(socket.as_raw_fd(), level, option, value, size) }.into())
        .map(drop)
}

/// A control message that holds one number.
#[derive(Clone, Copy)]
#[repr(C)]
struct Control {
    length: usize,
    level: c_int,
    kind: c_int,
    value: c_int,
}

impl Control {
    fn new<T>(level: c_int, kind: c_int, value: c_int) -> Self {
        Self { length: size_of::<libc::cmsghdr>() + size_of::<T>(), level, kind, value }
    }
}

/// Not through libc's wrappers, which a thread could be cancelled in with the card locked.
///
/// # Safety
/// The three parts must be valid for the call, which may write them if it receives.
unsafe fn transfer(
    call: i64,
    socket: &PrivateFd,
    name: (*mut u8, u32),
    bytes: *mut [u8],
    controls: &mut [Control],
) -> io::Result<(usize, libc::msghdr)> {
    let mut data = libc::iovec { iov_base: bytes.cast(), iov_len: bytes.len() };
    // SAFETY: zeros make a `msghdr`, and the caller vouches for what it is pointed to.
    unsafe {
        let mut message: libc::msghdr = mem::zeroed();
        (message.msg_name, message.msg_namelen) = (name.0.cast(), name.1);
        (message.msg_iov, message.msg_iovlen) = (&raw mut data, 1);
        (message.msg_control, message.msg_controllen) =
            (controls.as_mut_ptr().cast(), size_of_val(controls));
        let length = socket
            .with(|socket| check(libc::syscall(call, socket.as_raw_fd(), &raw mut message, 0)))?;
        Ok((length, message))
    }
}

pub(crate) struct Socket {
    interface: Interface,
    source: SocketAddr,
    pub(crate) sender: Arc<PrivateFd>,
    /// It stays the same descriptor, whether or not it is bound.
    pub(crate) receiver: Arc<PrivateFd>,
    /// Ends a wait on `receiver`, which does not notice that being replaced.
    pub(crate) bell: Arc<PrivateFd>,
    /// While it is bound: how many other members' sockets were when it joined them.
    bound_after: Option<usize>,
    duty: Duty,
    room: usize,
    /// The traffic class and the hop limit that `sender` is set to.
    marking: Option<(u8, u8)>,
    segmenting: bool,
}

impl Socket {
    pub(crate) fn open(interface: &Interface, member: &Member) -> Result<Self, AddressError> {
        let mut socket = Self::unbound(interface).map_err(|error| interface.explain(error))?;
        socket.see_to_port(member)?;
        Ok(socket)
    }

    fn unbound(interface: &Interface) -> io::Result<Self> {
        let (sender, receiver) = (interface.socket()?, interface.socket()?);
        // This also makes the identification of an unconnected socket's packets zero.
        match interface.address {
            IpAddr::V4(_) => {
                set(sender.as_fd(), SOL_IP, libc::IP_MTU_DISCOVER, libc::IP_PMTUDISC_DO)?
            }
            IpAddr::V6(_) => {
                set(sender.as_fd(), SOL_IPV6, libc::IPV6_MTU_DISCOVER, libc::IPV6_PMTUDISC_DO)?
            }
        }
        set(sender.as_fd(), SOL_SOCKET, libc::SO_SNDBUF, BUFFER)?;
        set(sender.as_fd(), SOL_SOCKET, libc::SO_RCVBUF, 0)?;
        set(receiver.as_fd(), SOL_SOCKET, libc::SO_RCVBUF, BUFFER)?;
        net::bind(&sender, &interface.with_port(interface.address, 0))?;
        let granted = net::sockopt::socket_recv_buffer_size(&receiver)?
            .min(net::sockopt::socket_send_buffer_size(&sender)?);
        Ok(Self {
            interface: interface.clone(),
            source: net::getsockname(&sender)?.try_into()?,
            sender: PrivateFd::new(sender)?,
            receiver: PrivateFd::new(receiver)?,
            bell: PrivateFd::new(eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?)?,
            bound_after: None,
            duty: Duty::default(),
            // The kernel counts its own overhead against the buffer.
            room: granted / 2,
            marking: None,
            segmenting: true,
        })
    }

    fn see_to_port(&mut self, member: &Member) -> Result<(), AddressError> {
        let commons = member.commons();
        let holds = self.duty.is_held_by(member, Duration::from_nanos(crate::clock()));
        let bound = || {
            member.enrolled(Roster::Bound, |slot| (slot == member.id().slot()).then(|| member.id()))
        };
        let others = holds.then(|| bound().into_iter().filter(|&id| id != member.id()).count());
        if others == self.bound_after {
            return Ok(());
        }
        // Closing one socket renumbers the others, so the holder then binds again to be last.
        let explain = |error| self.interface.explain(error);
        self.receiver
            .replace(self.interface.socket().map_err(explain)?)
            .map_err(|errno| explain(errno.into()))?;
        commons.enrol(Roster::Bound, holds);
        let outcome = match others {
            Some(0) if self.bound_after.is_none() => self.interface.check_free(),
            _ => Ok(()),
        };
        let outcome = outcome
            .and_then(|()| others.map_or(Ok(()), |others| self.bind(others).map_err(explain)));
        self.bound_after = others.filter(|_| outcome.is_ok());
        commons.enrol(Roster::Bound, self.bound_after.is_some());
        super::thread::interrupt(&self.bell);
        outcome
    }

    #[cold]
    fn mark(&mut self, Destination { traffic_class, hop_limit, .. }: Destination) {
        let (level, class, hops) = match self.interface.address {
            IpAddr::V4(_) => (SOL_IP, libc::IP_TOS, libc::IP_TTL),
            IpAddr::V6(_) => (SOL_IPV6, libc::IPV6_TCLASS, libc::IPV6_UNICAST_HOPS),
        };
        let set_both = |socket: BorrowedFd<'_>| {
            set(socket, level, class, c_int::from(traffic_class))?;
            set(socket, level, hops, c_int::from(hop_limit.max(1)))
        };
        self.marking = self.sender.with(set_both).ok().map(|()| (traffic_class, hop_limit));
    }

    fn bind(&self, place: usize) -> io::Result<()> {
        const RETURN_CONSTANT: u16 = 6;
        self.receiver.with(|socket| {
            for (level, option, value) in [
                (SOL_SOCKET, libc::SO_REUSEPORT, 1),
                (SOL_SOCKET, libc::SO_RCVBUF, BUFFER),
                (SOL_UDP, libc::UDP_GRO, 1),
            ] {
                set(socket, level, option, value)?;
            }
            // Soft-RoCE sends no UDP checksum.
            set(socket, SOL_UDP, libc::UDP_NO_CHECK6_RX, 1)?;
            net::bind(socket, &self.interface.with_port(self.interface.address, PORT))?;
            let mut pick = libc::sock_filter {
                code: RETURN_CONSTANT,
                jt: 0,
                jf: 0,
                k: place.try_into().unwrap_or(0),
            };
            set(
                socket,
                SOL_SOCKET,
                libc::SO_ATTACH_REUSEPORT_CBPF,
                libc::sock_fprog { len: 1, filter: &raw mut pick },
            )
        })
    }
}

impl Medium for Socket {
    fn source(&self) -> SocketAddr {
        self.source
    }

    fn batch_limit(&self) -> usize {
        if self.segmenting { BATCH_PACKETS } else { 1 }
    }

    fn room(&self) -> usize {
        self.room
    }

    fn send(&mut self, to: Destination, packets: &[u8], packet_size: usize) {
        if self.marking != Some((to.traffic_class, to.hop_limit)) {
            self.mark(to);
        }
        let mut segment =
            [Control::new::<u16>(SOL_UDP, libc::UDP_SEGMENT, packet_size.try_into().unwrap_or(0))];
        let (several, name) =
            (packets.len() > packet_size, self.interface.with_port(to.address, PORT).as_any());
        let (name, controls) =
            ((name.as_ptr().cast_mut().cast(), name.addr_len()), &mut segment[..several.into()]);
        // SAFETY: all three outlast the call, which only reads them.
        let sent = unsafe {
            transfer(
                libc::SYS_sendmsg,
                &self.sender,
                name,
                ptr::from_ref(packets).cast_mut(),
                controls,
            )
        };
        // Before Linux 6.11 an interface that cannot checksum refuses to segment. Any other error is a loss.
        self.segmenting &=
            !(several && sent.is_err_and(|error| error.raw_os_error() == Some(libc::EIO)));
    }

    fn receive(&mut self, buffer: &mut [u8]) -> Option<Received> {
        self.bound_after?;
        let mut name = SocketAddr::from((Ipv6Addr::UNSPECIFIED, 0)).as_any();
        let mut controls = [Control::new::<c_int>(0, 0, 0)];
        // SAFETY: the name has room for either family, and the kernel says how much of it is used.
        let (length, source) = unsafe {
            let place = (name.as_mut_ptr().cast(), name.addr_len());
            let (length, message) =
                transfer(libc::SYS_recvmsg, &self.receiver, place, buffer, &mut controls).ok()?;
            (length, SocketAddrAny::read(name.as_ptr(), message.msg_namelen).try_into().ok()?)
        };
        let merged = controls
            .iter()
            .find(|control| (control.level, control.kind) == (SOL_UDP, libc::UDP_GRO));
        let packet_size =
            merged.and_then(|control| control.value.try_into().ok()).unwrap_or(length);
        Some(Received { source, length, packet_size })
    }

    fn keep_house(&mut self, member: &Member) {
        // Somebody else may have the port for the moment, and it is tried again next time.
        let _ = self.see_to_port(member);
    }
}
