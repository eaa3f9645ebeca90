//! The faults that a user asks for, as text and as values.

use std::num::NonZeroU64;
use std::str::FromStr;
use std::time::Duration;

use umlx5_hw::command::Command;

/// A model of a firmware command, which takes a card some hundreds of microseconds.
const FIRMWARE_TIME: Duration = Duration::from_micros(300);
const LONGEST_TIME: Duration = Duration::from_secs(24 * 3600);

/// One fault. A count or a time runs from when the fault is set.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Injection {
    /// Fails this registration, counted from one. That is the driver's to do.
    FailRegistration(NonZeroU64),
    /// Fails this firmware command, counting all or those of one kind.
    FailCommand(Option<Command>, NonZeroU64),
    /// Fails this UMR, whoever posts it.
    FailUmr(NonZeroU64),
    /// Fails this send, write, read or atomic operation.
    FailRequest(NonZeroU64),
    /// Loses this share of what the card sends.
    Drop(f64),
    /// Holds back what the card sends.
    Delay(Duration),
    /// Takes the port down after this long.
    PortDown(Duration),
    /// Brings it up after this long.
    PortUp(Duration),
    /// Puts the card in internal error after this long.
    KillCard(Duration),
    /// Limits pinned memory to this many bytes, or to the process's own limit.
    Memlock(Option<u64>),
    /// Makes each firmware command take this long.
    SlowFirmware(Duration),
    /// Restarts the chance behind [`Self::Drop`].
    Seed(u64),
    /// Ends every fault that can be ended.
    None,
}

/// How a fault is written.
pub struct Syntax {
    /// Its name, and what follows that.
    pub form: &'static str,
    /// What it does.
    pub meaning: &'static str,
    read: fn(&str) -> Result<Injection, &'static str>,
}

/// Every fault that there is.
pub const FAULTS: &[Syntax] = &[
    Syntax {
        form: "fail-registration=N",
        meaning: "Fail the Nth memory registration",
        read: |text| count(text).map(Injection::FailRegistration),
    },
    Syntax {
        form: "fail-command=[NAME:]N",
        meaning: "Fail the Nth firmware command, or the Nth such as CREATE_QP",
        read: |text| match text.split_once(':') {
            Some((name, nth)) => Ok(Injection::FailCommand(Some(command(name)?), count(nth)?)),
            None => Ok(Injection::FailCommand(None, count(text)?)),
        },
    },
    Syntax {
        form: "fail-umr=N",
        meaning: "Fail the Nth UMR, the driver's own included",
        read: |text| count(text).map(Injection::FailUmr),
    },
    Syntax {
        form: "fail-request=N",
        meaning: "Fail the Nth send, write, read or atomic operation",
        read: |text| count(text).map(Injection::FailRequest),
    },
    Syntax {
        form: "drop=SHARE",
        meaning: "Lose a share of what is sent, such as 1%",
        read: |text| share(text).map(Injection::Drop),
    },
    Syntax {
        form: "delay=TIME",
        meaning: "Hold back what is sent, such as by 2ms",
        read: |text| time(text).map(Injection::Delay),
    },
    Syntax {
        form: "port-down[=TIME]",
        meaning: "Take the port down, now or after TIME",
        read: |text| time_or(text, Duration::ZERO).map(Injection::PortDown),
    },
    Syntax {
        form: "port-up[=TIME]",
        meaning: "Bring the port up, now or after TIME",
        read: |text| time_or(text, Duration::ZERO).map(Injection::PortUp),
    },
    Syntax {
        form: "kill-card[=TIME]",
        meaning: "Put the card in internal error, now or after TIME",
        read: |text| time_or(text, Duration::ZERO).map(Injection::KillCard),
    },
    Syntax {
        form: "memlock[=SIZE]",
        meaning: "Limit pinned memory to `ulimit -l`, or to SIZE",
        read: |text| (!text.is_empty()).then(|| size(text)).transpose().map(Injection::Memlock),
    },
    Syntax {
        form: "slow-firmware[=TIME]",
        meaning: "Make each firmware command take 300us, or TIME",
        read: |text| time_or(text, FIRMWARE_TIME).map(Injection::SlowFirmware),
    },
    Syntax {
        form: "seed=N",
        meaning: "Choose what `drop` loses; the default is 0",
        read: |text| text.parse().map(Injection::Seed).or(Err("a whole number")),
    },
    Syntax {
        form: "none",
        meaning: "End all faults, but a card that was killed stays dead",
        read: |text| if text.is_empty() { Ok(Injection::None) } else { Err("no value") },
    },
];

impl Syntax {
    fn name(&self) -> &'static str {
        self.form.split(['=', '[']).next().unwrap_or_default()
    }
}

fn count(text: &str) -> Result<NonZeroU64, &'static str> {
    text.trim().parse().or(Err("a count from 1"))
}

fn command(name: &str) -> Result<Command, &'static str> {
    let is_named = |command: &Command| format!("{command:?}").eq_ignore_ascii_case(name.trim());
    (0..0x1000).map(Command).find(is_named).ok_or("a command such as CREATE_QP before its colon")
}

fn share(text: &str) -> Result<f64, &'static str> {
    let (number, whole) = text.strip_suffix('%').map_or((text, 1.0), |number| (number, 100.0));
    let share = number.trim().parse().ok().map(|number: f64| number / whole);
    share.filter(|share| (0.0..=1.0).contains(share)).ok_or("a share from 0% to 100%, or 0 to 1")
}

fn time(text: &str) -> Result<Duration, &'static str> {
    let time = humantime::parse_duration(text).ok().filter(|time| *time <= LONGEST_TIME);
    time.ok_or("a time of up to a day with its unit, such as 50us, 2ms or 1.5s")
}

fn time_or(text: &str, default: Duration) -> Result<Duration, &'static str> {
    if text.is_empty() { Ok(default) } else { time(text) }
}

fn size(text: &str) -> Result<u64, &'static str> {
    parse_size::Config::new().with_binary().parse_size(text).or(Err("a size such as 64K or 8MiB"))
}

/// Why some text names no faults.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[expect(missing_docs, reason = "the messages are the documentation")]
pub enum PlanError {
    #[error("there is no fault {name:?}; the nearest is {nearest}")]
    Unknown { name: String, nearest: &'static str },
    #[error("the fault {form} takes {wanted}, not {found:?}")]
    Value { form: &'static str, wanted: &'static str, found: String },
}

impl FromStr for Injection {
    type Err = PlanError;

    fn from_str(text: &str) -> Result<Self, PlanError> {
        let (name, value) = text.split_once('=').unwrap_or((text, ""));
        let (plain, value) = (name.trim().to_ascii_lowercase().replace('_', "-"), value.trim());
        // A name that was only cut short beats any that is merely alike.
        let likeness = |syntax: &Syntax| {
            f64::from(syntax.name().starts_with(&plain))
                + strsim::jaro_winkler(syntax.name(), &plain)
        };
        let nearest = FAULTS.iter().max_by(|a, b| likeness(a).total_cmp(&likeness(b)));
        let syntax @ &Syntax { form, read, .. } = nearest.expect("there are faults");
        if syntax.name() != plain {
            return Err(PlanError::Unknown { name: name.trim().to_owned(), nearest: form });
        }
        read(value).map_err(|wanted| PlanError::Value { form, wanted, found: value.to_owned() })
    }
}

/// Faults, in the order in which they are set. As text they are separated by commas or spaces.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Plan(pub Vec<Injection>);

fn starts_a_fault(word: &str) -> bool {
    word.find('=').is_some_and(|place| place != 0)
        || !matches!(word.parse::<Injection>(), Err(PlanError::Unknown { .. }))
}

impl FromStr for Plan {
    type Err = PlanError;

    fn from_str(text: &str) -> Result<Self, PlanError> {
        let mut items = Vec::<String>::new();
        for (place, word) in text.split(',').flat_map(|item| item.split_whitespace().enumerate()) {
            match items.last_mut() {
                // As in `delay = 2 ms`.
                Some(item) if place != 0 && !starts_a_fault(word) => *item += &format!(" {word}"),
                _ => items.push(word.into()),
            }
        }
        items.iter().map(|item| item.parse()).collect::<Result<_, _>>().map(Self)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn values_are_taken_as_people_write_them() {
        let plan = " Drop = 2.5 %, drop=0.025,delay=1.5 ms PORT_DOWN memlock=64k,fail-command=create_qp:2,";
        let wanted = vec![
            Injection::Drop(0.025),
            Injection::Drop(0.025),
            Injection::Delay(Duration::from_micros(1500)),
            Injection::PortDown(Duration::ZERO),
            Injection::Memlock(Some(65536)),
            Injection::FailCommand(Some(Command::CREATE_QP), NonZeroU64::new(2).unwrap()),
        ];
        assert_eq!(plan.parse(), Ok(Plan(wanted)));
    }

    #[test]
    fn mistakes_are_named() {
        for (text, message) in [
            ("dorp=1%", r#"there is no fault "dorp"; the nearest is drop=SHARE"#),
            ("fail-reg=3", "the nearest is fail-registration=N"),
            ("drop=5", r#"takes a share from 0% to 100%, or 0 to 1, not "5""#),
            ("drop=NaN", "takes a share"),
            ("delay=5", "with its unit"),
            ("kill-card=1000years", "up to a day"),
            ("fail-umr=0", "a count from 1"),
            ("fail-command=MAKE_QP:1", "such as CREATE_QP"),
            ("none=1", "takes no value"),
        ] {
            let error = text.parse::<Plan>().unwrap_err().to_string();
            assert!(error.contains(message), "{error}");
        }
    }
}
