//! Sense data: why a command ended in a check condition.

use std::fmt;

codes! {
    /// The class of a failure.
    SenseKey(u8) {
        NO_SENSE = 0x0,
        RECOVERED_ERROR = 0x1,
        NOT_READY = 0x2,
        MEDIUM_ERROR = 0x3,
        HARDWARE_ERROR = 0x4,
        ILLEGAL_REQUEST = 0x5,
        UNIT_ATTENTION = 0x6,
        DATA_PROTECT = 0x7,
        ABORTED_COMMAND = 0xb,
    }
}

/// A failure's class and its cause.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Sense {
    /// The class.
    pub key: SenseKey,
    /// The additional sense code and its qualifier.
    pub code: [u8; 2],
}

macro_rules! senses {
    ($($name:ident = $key:ident $code:literal $qualifier:literal $text:literal,)*) => {
        impl Sense {
            $(
                #[doc = $text]
                pub const $name: Self = Self { key: SenseKey::$key, code: [$code, $qualifier] };
            )*

            fn text(self) -> Option<&'static str> {
                match self {
                    $(Self::$name => Some($text),)*
                    _ => None,
                }
            }
        }
    };
}

senses! {
    NONE = NO_SENSE 0x00 0x00 "no additional sense information",
    BECOMING_READY = NOT_READY 0x04 0x01 "logical unit is in process of becoming ready",
    WRITE_ERROR = MEDIUM_ERROR 0x0c 0x00 "write error",
    READ_ERROR = MEDIUM_ERROR 0x11 0x00 "unrecovered read error",
    INVALID_UNIT_FIELD = ILLEGAL_REQUEST 0x0e 0x03 "invalid field in command information unit",
    PARAMETER_LENGTH = ILLEGAL_REQUEST 0x1a 0x00 "parameter list length error",
    INVALID_OPERATION = ILLEGAL_REQUEST 0x20 0x00 "invalid command operation code",
    OUT_OF_RANGE = ILLEGAL_REQUEST 0x21 0x00 "logical block address out of range",
    INVALID_FIELD = ILLEGAL_REQUEST 0x24 0x00 "invalid field in CDB",
    NO_SUCH_UNIT = ILLEGAL_REQUEST 0x25 0x00 "logical unit not supported",
    INVALID_PARAMETER = ILLEGAL_REQUEST 0x26 0x00 "invalid field in parameter list",
    CANNOT_SAVE = ILLEGAL_REQUEST 0x39 0x00 "saving parameters not supported",
    INVALID_MESSAGE = ILLEGAL_REQUEST 0x49 0x00 "invalid message error",
    POWER_ON = UNIT_ATTENTION 0x29 0x00 "power on, reset, or bus device reset occurred",
    UNIT_RESET = UNIT_ATTENTION 0x29 0x03 "bus device reset function occurred",
    WRITE_PROTECTED = DATA_PROTECT 0x27 0x00 "write protected",
    NO_SPACE = DATA_PROTECT 0x27 0x07 "space allocation failed write protect",
}

impl Sense {
    /// Reads sense data in the fixed or the descriptor format.
    pub fn decode(bytes: &[u8]) -> Option<Self> {
        let (key, code) = match bytes.first()? & 0x7f {
            0x70 | 0x71 => (bytes.get(2)?, bytes.get(12..14)),
            0x72 | 0x73 => (bytes.get(1)?, bytes.get(2..4)),
            _ => return None,
        };
        let code = code.and_then(|code| code.try_into().ok()).unwrap_or_default();
        Some(Self { key: SenseKey(key & 0xf), code })
    }

    /// It in the fixed format.
    pub fn to_fixed(self) -> [u8; 18] {
        let [code, qualifier] = self.code;
        [0x70, 0, self.key.0, 0, 0, 0, 0, 10, 0, 0, 0, 0, code, qualifier, 0, 0, 0, 0]
    }

    /// It in the descriptor format.
    pub fn to_descriptor(self) -> [u8; 8] {
        [0x72, self.key.0, self.code[0], self.code[1], 0, 0, 0, 0]
    }

    /// Whether the same command may work if it is sent again.
    pub fn is_transient(self) -> bool {
        matches!(self.key, SenseKey::UNIT_ATTENTION | SenseKey::ABORTED_COMMAND)
            || self == Self::BECOMING_READY
    }
}

impl fmt::Display for Sense {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.text() {
            Some(text) => write!(f, "{}: {text}", self.key),
            None => write!(f, "{}: sense code {:02x}/{:02x}", self.key, self.code[0], self.code[1]),
        }
    }
}
