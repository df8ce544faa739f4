//! Claims that workers hold. They are in the store, so any relay can serve them, and they outlast it.
//!
//! A relay *asks* for the messages that its workers want. A lane starts some, and writes them as an
//! *offer* to that relay. Workers end their claims with *settlements*, which the lane reads and records.

use std::{fmt, str::FromStr, time::Duration};

use super::{AttemptState, LaneId, Position, RelayId, Sequence};
use crate::{RangeSet, Time, lane::AttemptEnd};

/// Names an offer. It is random.
pub type OfferId = i64;

/// Names one claim. It is random, and a message that is claimed again has a new one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Token(pub u128);

impl Token {
    /// The token of the claim that has this [`secret`](OfferedMessage::secret) in an offer.
    pub fn new(offer: OfferId, secret: i64) -> Self {
        Self(u128::from(offer.cast_unsigned()) << 64 | u128::from(secret.cast_unsigned()))
    }

    /// The claim's offer.
    pub fn offer(self) -> OfferId {
        (self.0 >> 64) as i64
    }

    /// The claim's [`secret`](OfferedMessage::secret).
    pub fn secret(self) -> i64 {
        self.0 as i64
    }

    /// The claim's place in its offer, from 1.
    pub fn place(self) -> i64 {
        self.secret() & 0xffff
    }
}

/// Writes 32 hexadecimal digits, which is what `sendoff.complete` takes.
impl fmt::Display for Token {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:032x}", self.0)
    }
}

impl FromStr for Token {
    type Err = std::num::ParseIntError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        u128::from_str_radix(text, 16).map(Self)
    }
}

/// Messages that a lane has started together, and whose outcomes will come as [`Settlement`]s.
#[derive(Clone, Debug)]
pub struct Offer {
    /// Its name.
    pub id: OfferId,
    /// The relay whose workers get it. With none, the lane sends it to a receiver itself.
    pub relay: Option<RelayId>,
    /// When its attempts began.
    pub began: Time,
    /// How long each claim lasts, unless it is extended.
    pub timeout: Duration,
    /// Whether the queue holds unknown outcomes.
    pub hold: bool,
    /// At most 65,535, of different keys. As the store gives an offer back, it leaves out those that
    /// the call is not about.
    pub messages: Vec<OfferedMessage>,
}

/// One claim of an [`Offer`].
#[derive(Clone, Copy, Debug)]
pub struct OfferedMessage {
    /// The message's place in its queue.
    pub sequence: Sequence,
    /// Its place in the log.
    pub position: Position,
    /// The claim's place in the offer, from 1, in the low 16 bits. The rest cannot be guessed.
    pub secret: i64,
    /// Its earlier attempts. The store keeps `attempts`, `in_doubt`, and the time of a replay.
    pub past: AttemptState,
}

/// How some claims of one offer have ended.
#[derive(Clone, Debug)]
pub struct Settlement {
    /// The offer.
    pub offer: OfferId,
    /// The claims' [places](Token::place).
    pub places: RangeSet,
    /// How they ended.
    pub end: AttemptEnd,
}

/// What a lane tells the store about its offers.
#[derive(Clone, Debug, Default)]
pub struct Exchange {
    /// Whether the lane wants a turn at the queue's asks, or `None` if no worker pulls from it.
    ///
    /// Lanes that want one wait in line. A lane goes to the back after each offer, and loses its
    /// place if it leaves an ask unanswered for [`TURN`](Self::TURN) while another waits.
    pub ready: Option<bool>,
    /// An offer to write durably. It uses up its relay's ask, and what exceeds that is settled as released.
    pub offer: Option<Offer>,
    /// Rises with each call under one lease. A store writes no offer whose serial it has reached.
    pub serial: i64,
    /// Offers whose claims should be settled as expired, if their time has run out.
    pub expire: Vec<OfferId>,
    /// [`Exchanged::cursor`] of the last call.
    pub cursor: Option<String>,
}

impl Exchange {
    /// How long a lane's turn lasts.
    pub const TURN: Duration = Duration::from_secs(1);
}

/// The answer to an [`Exchange`].
#[derive(Clone, Debug, Default)]
pub struct Exchanged {
    /// The oldest ask, as a relay and how many messages it wants, if it is the lane's turn.
    pub ask: Option<(RelayId, usize)>,
    /// Every settlement since the cursor, and perhaps some from before it.
    pub settlements: Vec<Settlement>,
    /// Says which settlements have been read.
    pub cursor: String,
    /// For each of `expire` that still has open claims, when the next of them runs out.
    pub expiries: Vec<(OfferId, Time)>,
    /// The lane whose turn has just begun.
    pub next_lane: Option<LaneId>,
}

/// A relay's request for the messages that its workers are waiting for.
#[derive(Clone, Copy, Debug)]
pub struct Ask<'a> {
    /// The relay. Its asks end with its lease.
    pub relay: RelayId,
    /// The queue's name.
    pub queue: &'a str,
    /// How many messages. This replaces the relay's last ask, and 0 withdraws it.
    pub wanted: usize,
    /// [`Asked::cursor`] of the last call, or 0.
    pub cursor: i64,
}

/// The answer to an [`Ask`].
#[derive(Clone, Debug, Default)]
pub struct Asked {
    /// The open claims that the relay has been offered since the cursor. If there are any, the ask
    /// was not stored.
    pub offers: Vec<Offer>,
    /// Says which offers have been read.
    pub cursor: i64,
    /// The lane whose turn it is, if the ask has changed.
    pub lane: Option<LaneId>,
}

/// Who is extending or settling claims.
#[derive(Clone, Copy, Debug, Default)]
pub struct Holder<'a> {
    /// The relay that makes the call. It wakes its own lanes, so the store need not signal them.
    pub relay: Option<RelayId>,
    /// If set, the claims of any other queue are refused.
    pub queues: Option<&'a [String]>,
}

/// The answer to [`Store::settle`](super::Store::settle).
#[derive(Clone, Debug, Default)]
pub struct Settled {
    /// The claims that were open, and are now settled durably.
    pub recorded: Vec<Token>,
    /// The lanes that have something new to read.
    pub lanes: Vec<LaneId>,
}
