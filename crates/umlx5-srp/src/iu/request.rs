//! What an initiator sends once it has logged in.

use umlx5::Remote;
use zerocopy::big_endian::U32;
use zerocopy::{FromBytes, IntoBytes};

use super::layout::{CommandHeader, Descriptor, Indirect, Management, Notice};
use super::{Format, Kind, LogoutReason};

/// Twice what Linux can be configured to send.
const MAX_TABLE: usize = 4096 * size_of::<Descriptor>();

/// An information unit from an initiator.
#[derive(Debug, PartialEq, Eq)]
pub enum Request<'a> {
    /// A SCSI command.
    Command(Command<'a>),
    /// A task management function.
    Management(&'a Management),
    /// It is leaving.
    Logout,
    /// It has taken the credits that the target sent unasked.
    CreditResponse,
}

/// A SCSI command and its buffers.
#[derive(Debug, PartialEq, Eq)]
pub struct Command<'a> {
    /// Its fixed part.
    pub header: &'a CommandHeader,
    /// The data-out and the data-in buffer, unless a description contradicts itself.
    pub buffers: Option<[Data<'a>; 2]>,
}

/// Where a command's data is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Data<'a> {
    /// In these pieces, of which there may be none.
    Listed(&'a [Descriptor]),
    /// In the pieces of a table that has to be fetched.
    Table(&'a Indirect),
    /// In the information unit.
    Immediate(&'a [u8]),
}

impl Data<'_> {
    /// The size of the buffer in bytes.
    pub fn size(&self) -> usize {
        match self {
            Self::Listed(list) => Descriptor::total(list),
            Self::Table(indirect) => indirect.length.get() as usize,
            Self::Immediate(bytes) => bytes.len(),
        }
    }
}

impl<'a> Request<'a> {
    /// Decodes `unit`, or says why its channel must end. `immediate` is the offset of immediate data,
    /// if the login agreed on one.
    pub fn decode(unit: &'a [u8], immediate: Option<usize>) -> Result<Self, LogoutReason> {
        let notice = Notice::ref_from_prefix(unit).or(Err(LogoutReason::INVALID_LENGTH))?.0;
        match notice.kind {
            Kind::COMMAND => Command::decode(unit, immediate).map(Self::Command),
            Kind::MANAGEMENT => Ok(Self::Management(take(&mut &*unit)?)),
            Kind::INITIATOR_LOGOUT => Ok(Self::Logout),
            Kind::CREDIT_RESPONSE => Ok(Self::CreditResponse),
            Kind::EVENT_RESPONSE => Err(LogoutReason::UNASKED_RESPONSE),
            _ => Err(LogoutReason::INVALID_TYPE),
        }
    }
}

impl<'a> Command<'a> {
    fn decode(unit: &'a [u8], immediate: Option<usize>) -> Result<Self, LogoutReason> {
        let rest = &mut &*unit;
        let header: &CommandHeader = take(rest)?;
        take_many::<u8>(rest, header.extra_cdb & !3)?;
        let data_out = match (Format(header.formats >> 4), immediate) {
            (Format::IMMEDIATE, Some(offset)) => {
                let length = take::<U32>(rest)?.get() as usize;
                let bytes = unit.get(offset..).and_then(|data| data.get(..length));
                let follows_descriptors = unit.len() - rest.len() <= offset;
                let bytes = bytes.ok_or(LogoutReason::INVALID_LENGTH)?;
                follows_descriptors.then_some(Data::Immediate(bytes))
            }
            (format, _) => describe(rest, format, header.out_count, LogoutReason::DATA_OUT_FORMAT)?,
        };
        let format = Format(header.formats & 0xf);
        let data_in = describe(rest, format, header.in_count, LogoutReason::DATA_IN_FORMAT)?;
        Ok(Self { header, buffers: data_out.zip(data_in).map(Into::into) })
    }
}

fn describe<'a>(
    rest: &mut &'a [u8],
    format: Format,
    count: u8,
    unsupported: LogoutReason,
) -> Result<Option<Data<'a>>, LogoutReason> {
    match format {
        Format::NONE => Ok(Some(Data::Listed(&[]))),
        Format::DIRECT => Ok(Some(Data::Listed(take_many(rest, 1)?))),
        Format::INDIRECT => {
            let indirect: &Indirect = take(rest)?;
            let list: &[Descriptor] = take_many(rest, count)?;
            let table = indirect.table.length.get() as usize;
            Ok(if table == size_of_val(list) {
                let adds_up = Descriptor::total(list) == indirect.length.get() as usize;
                adds_up.then_some(Data::Listed(list))
            } else {
                let is_whole = table.is_multiple_of(size_of::<Descriptor>());
                let fits = (size_of_val(list)..=MAX_TABLE).contains(&table);
                (is_whole && fits).then_some(Data::Table(indirect))
            })
        }
        _ => Err(unsupported),
    }
}

fn take<'a, T: FromBytes + zerocopy::Immutable>(
    rest: &mut &'a [u8],
) -> Result<&'a T, LogoutReason> {
    Ok(&take_many(rest, 1)?[0])
}

fn take_many<'a, T: FromBytes + zerocopy::Immutable>(
    rest: &mut &'a [u8],
    count: u8,
) -> Result<&'a [T], LogoutReason> {
    let taken = <[T]>::ref_from_prefix_with_elems(rest, count.into());
    let (values, after) = taken.or(Err(LogoutReason::INVALID_LENGTH))?;
    *rest = after;
    Ok(values)
}

/// Replaces `unit` with a command whose data is in `pieces`, going `out` or coming in.
///
/// More than one piece needs a `table` of them all, and as many as fit in `room` bytes are repeated
/// in the unit.
pub fn encode_command(
    unit: &mut Vec<u8>,
    mut header: CommandHeader,
    out: bool,
    pieces: &[Remote],
    table: Option<Remote>,
    room: usize,
) {
    let fixed = size_of::<CommandHeader>() + size_of::<Indirect>();
    let fit = (room.saturating_sub(fixed) / size_of::<Descriptor>()).min(pieces.len());
    let (format, count) = match (table, pieces) {
        (Some(_), _) => (Format::INDIRECT, u8::try_from(fit).unwrap_or(u8::MAX)),
        (None, []) => (Format::NONE, 0),
        (None, _) => (Format::DIRECT, 0),
    };
    (header.kind, header.formats) = (Kind::COMMAND, if out { format.0 << 4 } else { format.0 });
    (header.out_count, header.in_count) = if out { (count, 0) } else { (0, count) };
    unit.clear();
    unit.extend(header.as_bytes());
    let mut listed = pieces;
    if let Some(table) = table {
        let length = crate::narrow(pieces.iter().map(|piece| piece.length).sum());
        unit.extend(Indirect { table: table.into(), length: length.into() }.as_bytes());
        listed = &pieces[..count.into()];
    }
    listed.iter().for_each(|&piece| unit.extend(Descriptor::from(piece).as_bytes()));
}
