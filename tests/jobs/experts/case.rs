//! A layer and a batch for each rank, all of which any rank can work out from a seed, and what
//! dispatch and combine must make of them.

use std::ops::Range;

use fastrand::Rng;
use weftlink::experts::{Batch, Config, Dispatcher, Float, MASKED, Mode, Quantisation, Route};
use weftlink::{Communicator, bf16, f16};

pub(super) trait Number: Float + Into<f32> {
    fn nearest(value: f32) -> Self;
}

macro_rules! numbers {
    ($($element:ty = $nearest:expr),*) => {$(
        impl Number for $element {
            fn nearest(value: f32) -> Self {
                $nearest(value)
            }
        }
    )*};
}

numbers!(f32 = f32::from, bf16 = bf16::from_f32, f16 = f16::from_f32);

#[derive(Clone, Copy, Debug)]
pub(super) enum Choosing {
    Uniformly,
    /// Some choices are masked, and some whole tokens.
    WithMasks,
    Only(i32),
}

#[derive(Clone, Debug)]
pub(super) struct Case {
    pub(super) seed: u64,
    pub(super) experts: usize,
    pub(super) hidden: usize,
    pub(super) top_k: usize,
    pub(super) mode: Mode,
    pub(super) max_tokens: usize,
    pub(super) quantisation: Option<Quantisation>,
    pub(super) scale_group: usize,
    pub(super) experts_per_rank: Option<Vec<usize>>,
    /// By rank.
    pub(super) tokens: Vec<usize>,
    pub(super) choosing: Choosing,
}

pub(super) struct Inputs<T> {
    pub(super) tokens: Vec<T>,
    pub(super) choices: Vec<i32>,
    pub(super) weights: Vec<f32>,
}

impl<T: Number> Inputs<T> {
    pub(super) fn batch(&self) -> Batch<'_, T> {
        Batch::new(&self.tokens, &self.choices, &self.weights)
    }
}

fn expert<T: Number>(number: usize, value: T) -> T {
    T::nearest(value.into() * (0.5 + (number * 7 % 11) as f32 / 8.0))
}

fn fp8(bits: u8) -> f32 {
    let (exponent, mantissa) = (i32::from(bits >> 3 & 15), f32::from(bits & 7) / 8.0);
    let magnitude = (mantissa + f32::from(exponent > 0)) * 2f32.powi(exponent.max(1) - 7);
    if bits < 128 { magnitude } else { -magnitude }
}

impl Case {
    pub(super) fn plain(
        ranks: usize,
        tokens: usize,
        (experts, hidden, top_k): (usize, usize, usize),
    ) -> Self {
        Self {
            seed: 0,
            experts,
            hidden,
            top_k,
            mode: Mode::Throughput,
            max_tokens: tokens,
            quantisation: None,
            scale_group: 128,
            experts_per_rank: None,
            tokens: vec![tokens; ranks],
            choosing: Choosing::Uniformly,
        }
    }

    pub(super) fn random(ranks: usize, seed: u64) -> Self {
        let mut random = Rng::with_seed(seed);
        let shape = (random.usize(1..=3 * ranks), random.usize(1..200), random.usize(1..=5));
        let mut counts = vec![0; ranks];
        (0..shape.0).for_each(|_| counts[random.usize(..ranks)] += 1);
        let forms = [None, None, Some(Quantisation::Int8), Some(Quantisation::Fp8)];
        let case = Self {
            seed,
            mode: super::MODES[seed as usize % 2],
            quantisation: forms[random.usize(..4)],
            scale_group: random.usize(1..150),
            experts_per_rank: random.bool().then_some(counts),
            ..Self::plain(ranks, random.usize(1..80), shape)
        };
        case.next_batch()
    }

    /// Other tokens for the same layer.
    pub(super) fn next_batch(&self) -> Self {
        let mut random = Rng::with_seed(self.seed);
        let only = Choosing::Only(random.usize(..self.experts) as i32);
        let choosing = [Choosing::Uniformly, Choosing::WithMasks, only][random.usize(..3)];
        let most = self.max_tokens >> random.usize(..3);
        let count = |_| [0, most, random.usize(..=most), random.usize(..=most)][random.usize(..4)];
        let tokens = self.tokens.iter().map(count).collect();
        Self { seed: random.u64(..), choosing, tokens, ..self.clone() }
    }

    pub(super) fn config(&self) -> Config {
        let config = Config::new(self.experts, self.hidden, self.top_k).mode(self.mode);
        let config = config.max_tokens(self.max_tokens).quantisation(self.quantisation);
        let config = config.scale_group(self.scale_group);
        self.experts_per_rank.iter().fold(config, |config, it| config.experts_per_rank(it))
    }

    fn experts_of(&self, rank: usize) -> Range<usize> {
        let ranks = self.tokens.len();
        let dealt = |rank| (rank..self.experts).step_by(ranks).count();
        let count = |rank| self.experts_per_rank.as_ref().map_or(dealt(rank), |it| it[rank]);
        (0..rank).map(count).sum()..(0..=rank).map(count).sum()
    }

    pub(super) fn inputs<T: Number>(&self, rank: usize) -> Inputs<T> {
        let (mut random, count) =
            (Rng::with_seed(self.seed ^ (rank as u64) << 20), self.tokens[rank]);
        let tokens =
            (0..count * self.hidden).map(|_| T::nearest(2.0 * random.f32() - 1.0)).collect();
        let choice = |at: usize| match self.choosing {
            Choosing::WithMasks if at / self.top_k % 5 == 1 || random.bool() => MASKED,
            Choosing::Only(expert) => expert,
            _ => random.usize(..self.experts) as i32,
        };
        let choices = Vec::from_iter((0..count * self.top_k).map(choice));
        // That of a masked choice must play no part.
        let weight = |&choice| if choice == MASKED { f32::NAN } else { random.f32() };
        Inputs { tokens, weights: choices.iter().map(weight).collect(), choices }
    }

    /// The most by which quantisation changes a value from −1 to 1, with a `bf16`'s rounding.
    fn slack(&self) -> f32 {
        match self.quantisation {
            None => 0.0,
            Some(Quantisation::Int8) => 0.5 / 127.0 + 1.0 / 256.0,
            Some(_) => 16.0 / 448.0 + 1.0 / 256.0,
        }
    }

    /// Checks what a dispatch gave, and then has the experts work on it.
    pub(super) fn check_and_compute<T: Number>(&self, rank: usize, route: &Route, rows: &mut [T]) {
        let all = Vec::from_iter((0..self.tokens.len()).map(|rank| self.inputs::<T>(rank)));
        assert!(route.groups().map(|(expert, _)| expert).eq(self.experts_of(rank)));
        assert!(route.groups().map(|(_, rows)| rows.len()).eq(route.counts().iter().copied()));
        let (mut row, slack) = (0, self.slack());
        for (number, group) in route.groups() {
            assert_eq!(group.start, row);
            for (from, inputs) in all.iter().enumerate() {
                for at in
                    (0..inputs.choices.len()).filter(|&at| inputs.choices[at] == number as i32)
                {
                    let (origin, token) = (route.origins()[row], at / self.top_k);
                    assert_eq!((origin.rank, origin.token), (from, token));
                    assert_eq!(origin.weight, inputs.weights[at]);
                    let found = &mut rows[row * self.hidden..][..self.hidden];
                    for (found, &sent) in
                        found.iter_mut().zip(&inputs.tokens[token * self.hidden..])
                    {
                        assert!(((*found).into() - sent.into()).abs() <= slack, "row {row}");
                        *found = expert(number, *found);
                    }
                    row += 1;
                }
            }
            assert_eq!(group.end, row);
        }
        assert_eq!((route.rows(), route.tokens()), (row, self.tokens[rank]));
    }

    /// Checks what a combine gave: without quantisation to the bit, in the promised order. Gives
    /// its relative L2 error, against sums in `f64`.
    pub(super) fn check_output<T: Number>(&self, rank: usize, output: &[T]) -> f64 {
        let Inputs { tokens, choices, weights } = self.inputs::<T>(rank);
        let owners = Vec::from_iter((0..self.tokens.len()).map(|rank| self.experts_of(rank)));
        let (mut error, mut norm) = (0.0, 0.0);
        for (at, (&value, &found)) in tokens.iter().zip(output).enumerate() {
            let own = at / self.hidden * self.top_k..(at / self.hidden + 1) * self.top_k;
            let (mut promised, mut exact, found) = (0.0, 0.0, found.into());
            for experts in &owners {
                let mut share = 0.0;
                for it in own.clone().filter(|&it| experts.contains(&(choices[it] as usize))) {
                    let result: f32 = expert(choices[it] as usize, value).into();
                    share += weights[it] * result;
                    exact += f64::from(weights[it]) * f64::from(result);
                }
                promised += T::nearest(share).into();
            }
            let promised: f32 = T::nearest(promised).into();
            let slack = 4.0 * self.top_k as f32 * self.slack();
            assert!((found - promised).abs() <= slack, "element {at}: {found} for {promised}");
            (error, norm) = (error + (f64::from(found) - exact).powi(2), norm + exact.powi(2));
        }
        (error / norm.max(f64::MIN_POSITIVE)).sqrt()
    }

    /// The receive half of a dispatch, which restores quantised tokens itself if `is_raw`.
    pub(super) fn receive<T: Number>(
        &self,
        dispatcher: &mut Dispatcher<T>,
        is_raw: bool,
    ) -> (Route, Vec<T>) {
        let (count, groups) = (dispatcher.incoming_rows().unwrap(), dispatcher.scales_per_row());
        let Some(quantisation) = self.quantisation.filter(|_| is_raw) else {
            let mut rows = vec![T::nearest(f32::NAN); count * self.hidden];
            return (dispatcher.dispatch_receive(&mut rows).unwrap(), rows);
        };
        let (mut values, mut scales) =
            (vec![0; count * self.hidden], vec![f32::NAN; count * groups]);
        let route = dispatcher.dispatch_receive_quantised(&mut values, &mut scales).unwrap();
        let restore = |(at, &bits): (usize, &u8)| {
            let value =
                if quantisation == Quantisation::Fp8 { fp8(bits) } else { (bits as i8).into() };
            T::nearest(
                value * scales[at / self.hidden * groups + at % self.hidden / self.scale_group],
            )
        };
        (route, values.iter().enumerate().map(restore).collect())
    }

    /// Dispatches and combines, in forms that differ between the ranks. Gives the output's error.
    pub(super) fn round_trip<T: Number>(
        &self,
        world: &Communicator,
        dispatcher: &mut Dispatcher<T>,
    ) -> f64 {
        const UNTOUCHED: f32 = 96.0;
        let (rank, inputs) = (world.rank(), self.inputs::<T>(world.rank()));
        let form = (self.seed % 6) as usize + rank;
        let (route, mut rows) = if form.is_multiple_of(3) {
            let most = self.tokens.iter().sum::<usize>() * self.top_k;
            let mut rows = vec![T::nearest(UNTOUCHED); most * self.hidden + 1];
            (dispatcher.dispatch(inputs.batch(), &mut rows).unwrap(), rows)
        } else {
            dispatcher.dispatch_send(inputs.batch()).unwrap();
            self.receive(dispatcher, form % 3 == 1)
        };
        assert!(rows[route.rows() * self.hidden..].iter().all(|&it| it.into() == UNTOUCHED));
        self.check_and_compute(rank, &route, &mut rows);

        let mut output = vec![T::nearest(UNTOUCHED); inputs.tokens.len() + 1];
        if form.is_multiple_of(2) {
            dispatcher.combine(&route, &rows, &mut output).unwrap();
        } else {
            dispatcher.combine_send(&route, &rows).unwrap();
            drop(rows);
            dispatcher.combine_receive(&mut output).unwrap();
        }
        assert_eq!(output.pop().map(T::into), Some(UNTOUCHED));
        self.check_output(rank, &output)
    }
}
