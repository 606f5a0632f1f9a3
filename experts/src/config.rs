//! What the ranks say about their experts.

use std::time::Duration;

use half::{bf16, f16};
use weftlink_collectives::Element;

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
    pub(crate) timeout: Option<Duration>,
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
}
