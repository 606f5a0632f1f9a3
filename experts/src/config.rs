//! What the ranks say about their experts, and the check that they all say the same.

use std::time::Duration;

use bytemuck::{Pod, Zeroable};
use half::{bf16, f16};
use weftlink_collectives::{Communicator, DataType, Element, hash};
use weftlink_engine::{Error, Result};

use crate::Dispatcher;
use crate::exchange::{Exchange, VERSION};
use crate::shape::Shape;
use crate::state::State;

/// The type of a token's elements: [`f32`], [`bf16`] or [`f16`](struct@f16).
pub trait Float: Element {}

impl Float for f32 {}
impl Float for bf16 {}
impl Float for f16 {}

/// How the ranks find room for each other's tokens. The results are the same.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Mode {
    /// A dispatch exchanges counts first, and the buffers grow to what is sent.
    #[default]
    Throughput,
    /// Tokens are written at once, into room that each rank has set aside for
    /// [`max_tokens`](Config::max_tokens) from every other.
    LowLatency,
}

/// The 8-bit form in which dispatched tokens travel. Each group of elements has an [`f32`] scale,
/// by which its values are multiplied to restore them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Quantisation {
    /// Whole numbers from −127 to 127, in two's complement.
    Int8,
    /// The OCP's E4M3, from −448 to 448, which PyTorch calls `float8_e4m3fn`.
    Fp8,
}

/// Describes a layer of experts. Every rank gives the same one, except for its timeout.
#[derive(Clone, Debug)]
#[must_use]
pub struct Config {
    pub(crate) experts: usize,
    pub(crate) hidden: usize,
    pub(crate) top_k: usize,
    pub(crate) mode: Mode,
    pub(crate) max_tokens: Option<usize>,
    pub(crate) quantisation: Option<Quantisation>,
    pub(crate) scale_group: usize,
    pub(crate) experts_per_rank: Option<Vec<usize>>,
    timeout: Option<Duration>,
}

impl Config {
    /// Tokens of `hidden` elements, each of which chooses `top_k` of this many `experts`.
    pub fn new(experts: usize, hidden: usize, top_k: usize) -> Self {
        Self {
            experts,
            hidden,
            top_k,
            mode: Mode::default(),
            max_tokens: None,
            quantisation: None,
            scale_group: 128,
            experts_per_rank: None,
            timeout: None,
        }
    }

    /// The default is [`Mode::Throughput`].
    pub fn mode(self, mode: Mode) -> Self {
        Self { mode, ..self }
    }

    /// The most tokens that one rank dispatches at a time. [`Mode::LowLatency`] needs it.
    pub fn max_tokens(self, tokens: usize) -> Self {
        Self { max_tokens: Some(tokens), ..self }
    }

    /// Has dispatched tokens travel in 8 bits. What is combined never does.
    pub fn quantisation(self, quantisation: impl Into<Option<Quantisation>>) -> Self {
        Self { quantisation: quantisation.into(), ..self }
    }

    /// How many consecutive elements share a scale. The default is 128, and a token's last group
    /// may be shorter. Give the hidden size for one scale per token.
    pub fn scale_group(self, elements: usize) -> Self {
        Self { scale_group: elements, ..self }
    }

    /// How many consecutive experts each rank has, which may be none. By default they are spread
    /// evenly, and the first ranks get one more where they do not divide.
    pub fn experts_per_rank(self, counts: &[usize]) -> Self {
        Self { experts_per_rank: Some(counts.to_vec()), ..self }
    }

    /// Bounds each wait of the dispatcher, in place of the job's timeout.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout: Some(timeout), ..self }
    }

    /// Makes this rank's dispatcher. It is a collective.
    ///
    /// # Errors
    /// [`Error::Argument`] if this makes no sense, and then the other ranks get an error too.
    /// [`Error::Mismatch`] if the ranks differ. Otherwise as for [`Communicator::window`].
    pub fn build<T: Float>(&self, communicator: &Communicator) -> Result<Dispatcher<T>> {
        self.start(communicator, T::TYPE).map(Dispatcher::new)
    }

    /// A dispatcher whose buffers are the bytes of elements of this type.
    ///
    /// # Errors
    /// As for [`build`](Self::build).
    #[doc(hidden)]
    pub fn build_untyped(
        &self,
        communicator: &Communicator,
        element: DataType,
    ) -> Result<Dispatcher<u8>> {
        self.start(communicator, element).map(Dispatcher::new)
    }

    fn start(&self, communicator: &Communicator, element: DataType) -> Result<State> {
        // A rank that has failed still takes part, so that the others fail too and do not wait.
        let shape = Shape::new(self, element, communicator.rank(), communicator.size());
        let mut all = vec![Summary::zeroed(); communicator.size()];
        communicator.allgather(&[shape.as_ref().map_or(all[0], Summary::of)], &mut all)?;
        let shape = shape?;
        for (rank, theirs) in all.iter().enumerate() {
            if let Some(difference) = theirs.differs_from(&all[shape.rank]) {
                return Err(Error::Mismatch(format!(
                    "rank {} {difference}; give every rank the same configuration of experts",
                    communicator.job_rank(rank)?
                )));
            }
        }
        Ok(State::new(Exchange::new(communicator, &shape, self.timeout)?, shape))
    }
}

/// What the ranks compare: a word for each of [`SETTINGS`], or zeros from one that has failed.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(transparent)]
struct Summary([u64; SETTINGS.len()]);

/// Each one's name, and how its word is shown.
type Setting = (&'static str, fn(u64) -> String);

const SETTINGS: [Setting; 10] = [
    ("format version", number),
    ("number of experts", number),
    ("hidden size", number),
    ("top_k", number),
    ("element type", |word| DataType::ALL.get(word as usize).map_or(number(word), text)),
    ("mode", |word| named(word, &["throughput", "low latency"])),
    ("max_tokens", number),
    ("quantisation", |word| named(word, &["none", "int8", "fp8"])),
    ("scale_group", number),
    ("experts_per_rank", |word| format!("a list with hash {word:x}")),
];

fn text(value: impl ToString) -> String {
    value.to_string()
}

fn number(word: u64) -> String {
    word.to_string()
}

fn named(word: u64, names: &[&str]) -> String {
    names.get(word as usize).map_or(number(word), text)
}

impl Summary {
    fn of(shape: &Shape) -> Self {
        Self([
            VERSION.into(),
            shape.experts() as u64,
            shape.hidden as u64,
            shape.top_k as u64,
            shape.element as u64,
            shape.mode as u64,
            shape.max_tokens as u64,
            shape.quantisation.map_or(0, |it| 1 + it as u64),
            shape.scale_group as u64,
            hash(shape.bounds.iter().copied()),
        ])
    }

    fn differs_from(&self, ours: &Self) -> Option<String> {
        if self.0[0] == 0 {
            return Some("has refused its own configuration".to_owned());
        }
        let at = (0..SETTINGS.len()).find(|&at| self.0[at] != ours.0[at])?;
        let (name, show) = SETTINGS[at];
        Some(format!("gave {} as the {name}, and this rank {}", show(self.0[at]), show(ours.0[at])))
    }
}
