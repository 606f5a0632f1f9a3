//! A configuration that has been checked, and the sizes that follow from it.

use std::ops::Range;

use weftlink_collectives::DataType;
use weftlink_engine::{Error, Result};

use crate::{Config, Mode, Quantisation};

/// These keep every count within 32 bits, and every length within 64.
const MAX_EXPERTS: usize = 1 << 20;
const MAX_HIDDEN: usize = 1 << 24;
const MAX_TOP_K: usize = 1 << 10;

pub(crate) struct Shape {
    pub(crate) rank: usize,
    pub(crate) hidden: usize,
    pub(crate) top_k: usize,
    pub(crate) element: DataType,
    pub(crate) mode: Mode,
    pub(crate) max_tokens: usize,
    pub(crate) quantisation: Option<Quantisation>,
    /// At most `hidden`, which it is without quantisation.
    pub(crate) scale_group: usize,
    /// Each rank's first expert, and then the number of experts.
    pub(crate) bounds: Vec<usize>,
    /// Each expert's rank.
    owners: Vec<u32>,
}

fn within(name: &str, value: usize, most: usize) -> Result<usize> {
    if !(1..=most).contains(&value) {
        return Err(Error::Argument(format!("{name} is {value}, but must be from 1 to {most}")));
    }
    Ok(value)
}

impl Shape {
    pub(crate) fn new(
        config: &Config,
        element: DataType,
        rank: usize,
        ranks: usize,
    ) -> Result<Self> {
        if !matches!(element, DataType::F32 | DataType::Bf16 | DataType::F16) {
            return Err(Error::Argument(format!("tokens are f32, bf16 or f16, and not {element}")));
        }
        let experts = within("the number of experts", config.experts, MAX_EXPERTS)?;
        let hidden = within("the hidden size", config.hidden, MAX_HIDDEN)?;
        let top_k = within("top_k", config.top_k, MAX_TOP_K)?;
        let most = u32::MAX as usize / top_k;
        let max_tokens = match (config.max_tokens, config.mode) {
            (Some(tokens), _) => within("max_tokens", tokens, most)?,
            (None, Mode::Throughput) => most,
            (None, Mode::LowLatency) => {
                let message = "the low-latency mode sets room aside for tokens; give max_tokens";
                return Err(Error::Argument(message.to_owned()));
            }
        };
        let scale_group = match config.quantisation {
            Some(_) => within("scale_group", config.scale_group.min(hidden), hidden)?,
            None => hidden,
        };

        let even = |rank| experts / ranks + usize::from(rank < experts % ranks);
        let counts = config.experts_per_rank.clone().unwrap_or((0..ranks).map(even).collect());
        let total = counts.iter().fold(0usize, |total, &count| total.saturating_add(count));
        if (counts.len(), total) != (ranks, experts) {
            return Err(Error::Argument(format!(
                "experts_per_rank places {total} experts on {} ranks, but there are {experts} \
                 experts and {ranks} ranks",
                counts.len()
            )));
        }
        let (mut bounds, mut owners) = (vec![0], Vec::new());
        for (rank, count) in counts.into_iter().enumerate() {
            owners.extend(std::iter::repeat_n(rank as u32, count));
            bounds.push(owners.len());
        }
        let Config { mode, quantisation, .. } = *config;
        Ok(Self {
            rank,
            hidden,
            top_k,
            element,
            mode,
            max_tokens,
            quantisation,
            scale_group,
            bounds,
            owners,
        })
    }

    pub(crate) fn ranks(&self) -> usize {
        self.bounds.len() - 1
    }

    pub(crate) fn experts(&self) -> usize {
        self.owners.len()
    }

    pub(crate) fn experts_of(&self, rank: usize) -> Range<usize> {
        self.bounds[rank]..self.bounds[rank + 1]
    }

    pub(crate) fn owner(&self, expert: usize) -> Option<usize> {
        self.owners.get(expert).map(|&rank| rank as usize)
    }

    /// The bytes of a token as the caller has it.
    pub(crate) fn row_bytes(&self) -> usize {
        self.hidden * self.element.size()
    }

    pub(crate) fn scales_per_row(&self) -> usize {
        self.quantisation.map_or(0, |_| self.hidden.div_ceil(self.scale_group))
    }

    /// The bytes of a dispatched token on its way. A quantised one is its values, then its scales.
    pub(crate) fn encoded_bytes(&self) -> usize {
        let quantised = self.hidden + self.scales_per_row() * size_of::<f32>();
        self.quantisation.map_or(self.row_bytes(), |_| quantised)
    }

    /// Refuses a buffer that is too short for `rows` rows of `width` elements of `size` bytes.
    pub(crate) fn check_room(
        (name, bytes): (&str, usize),
        rows: usize,
        (width, size): (usize, usize),
    ) -> Result<()> {
        if bytes / size / width < rows {
            return Err(Error::Length(format!(
                "{name} has {} elements, but needs {rows} rows of {width}; give a longer one",
                bytes / size
            )));
        }
        Ok(())
    }
}
