//! Solves the Poisson equation −Δu = f on the unit square, with u = 0 on its edges, by conjugate
//! gradients. Each rank holds a band of the grid's rows.
//!
//! ```sh
//! cargo build --release --example conjugate_gradient
//! weftlink run -n 4 -- target/release/examples/conjugate_gradient 500
//! ```

use std::num::NonZeroUsize;
use std::ops::Range;
use std::process::ExitCode;

use weftlink::{Communicator, Op, Result};

const DEFAULT_SIDE: usize = 200;
/// The residual to reach, relative to the right-hand side.
const TOLERANCE: f64 = 1e-10;
const HALO_TAG: u64 = 0;

/// The answer. The five-point stencil is exact on cubics, so any error is the solver's.
fn exact(x: f64, y: f64) -> f64 {
    (x - x * x) * (y - y * y * y)
}

/// f, which is −Δ of [`exact`].
fn source(x: f64, y: f64) -> f64 {
    2.0 * (y - y * y * y) + 6.0 * y * (x - x * x)
}

/// One rank's rows of a grid of `side` × `side` unknowns.
struct Band<'a> {
    world: &'a Communicator,
    side: usize,
    rows: Range<usize>,
}

impl<'a> Band<'a> {
    /// The first ranks take any spare rows, so those with no rows come last and neighbour nobody.
    fn new(world: &'a Communicator, side: usize) -> Self {
        let start = |rank: usize| rank * (side / world.size()) + rank.min(side % world.size());
        Self { world, side, rows: start(world.rank())..start(world.rank() + 1) }
    }

    /// The function's value at each of this band's points, row by row.
    fn sample(&self, function: impl Fn(f64, f64) -> f64) -> Vec<f64> {
        let coordinate = |index: usize| (index + 1) as f64 / (self.side + 1) as f64;
        let points = self.rows.start * self.side..self.rows.end * self.side;
        points.map(|at| function(coordinate(at % self.side), coordinate(at / self.side))).collect()
    }

    /// Sets `out` to the five-point stencil of `u`, which is −h²Δu at a spacing of h.
    fn stencil(&self, u: &[f64], out: &mut [f64]) -> Result<()> {
        if self.rows.is_empty() {
            return Ok(());
        }
        let (side, rank, last_row) = (self.side, self.world.rank(), u.len() - self.side);
        // The neighbours' nearest rows. Beyond the grid's edge they stay zero.
        let (mut above, mut below) = (vec![0.0; side], vec![0.0; side]);
        self.world.scope(|scope| {
            if self.rows.start > 0 {
                scope.recv(&mut above, rank - 1, HALO_TAG)?;
                scope.send(&u[..side], rank - 1, HALO_TAG)?;
            }
            if self.rows.end < side {
                scope.recv(&mut below, rank + 1, HALO_TAG)?;
                scope.send(&u[last_row..], rank + 1, HALO_TAG)?;
            }
            // While those rows travel, do all that needs only our own. The scope then waits.
            for row in (0..u.len()).step_by(side) {
                for at in row..row + side {
                    let left = if at > row { u[at - 1] } else { 0.0 };
                    let right = if at + 1 < row + side { u[at + 1] } else { 0.0 };
                    let up = if row > 0 { u[at - side] } else { 0.0 };
                    let down = if row < last_row { u[at + side] } else { 0.0 };
                    out[at] = 4.0 * u[at] - left - right - up - down;
                }
            }
            Ok(())
        })?;
        add_scaled(&mut out[..side], -1.0, &above);
        add_scaled(&mut out[last_row..], -1.0, &below);
        Ok(())
    }

    /// Every rank gets the same bits, so all of them stop at the same iteration.
    fn dot(&self, a: &[f64], b: &[f64]) -> Result<f64> {
        let mut sum = [a.iter().zip(b).map(|(a, b)| a * b).sum::<f64>()];
        self.world.allreduce_in_place(&mut sum, Op::Sum)?;
        Ok(sum[0])
    }

    /// ‖values − reference‖ / ‖reference‖, over the whole grid.
    fn relative_distance(&self, values: &[f64], reference: &[f64]) -> Result<f64> {
        let gap: Vec<_> = values.iter().zip(reference).map(|(a, b)| a - b).collect();
        Ok((self.dot(&gap, &gap)? / self.dot(reference, reference)?).sqrt())
    }
}

fn add_scaled(target: &mut [f64], scale: f64, values: &[f64]) {
    target.iter_mut().zip(values).for_each(|(target, value)| *target += scale * value);
}

pub(crate) struct Solution {
    /// This rank's rows.
    pub(crate) u: Vec<f64>,
    pub(crate) iterations: usize,
    /// Worked out afresh from `u`, for the iteration's own drifts.
    pub(crate) residual: f64,
    pub(crate) error: f64,
}

pub(crate) fn solve(world: &Communicator, side: usize) -> Result<Solution> {
    let band = Band::new(world, side);
    let spacing = 1.0 / (side + 1) as f64;
    let b = band.sample(|x, y| spacing * spacing * source(x, y));
    let (mut u, mut product) = (vec![0.0; b.len()], vec![0.0; b.len()]);
    let (mut residual, mut direction) = (b.clone(), b.clone());
    let mut norm_squared = band.dot(&b, &b)?;
    let goal = TOLERANCE * TOLERANCE * norm_squared;

    let mut iterations = 0;
    while norm_squared > goal {
        band.stencil(&direction, &mut product)?;
        let alpha = norm_squared / band.dot(&direction, &product)?;
        add_scaled(&mut u, alpha, &direction);
        add_scaled(&mut residual, -alpha, &product);
        let previous = std::mem::replace(&mut norm_squared, band.dot(&residual, &residual)?);
        let beta = norm_squared / previous;
        direction.iter_mut().zip(&residual).for_each(|(d, r)| *d = r + beta * *d);
        iterations += 1;
    }

    band.stencil(&u, &mut product)?;
    let residual = band.relative_distance(&product, &b)?;
    let error = band.relative_distance(&u, &band.sample(exact))?;
    Ok(Solution { u, iterations, residual, error })
}

fn run() -> Result<(), Box<dyn std::error::Error>> {
    let side = match std::env::args().nth(1) {
        None => DEFAULT_SIDE,
        Some(text) => text
            .parse::<NonZeroUsize>()
            .map_err(|_| format!("the grid's side is {text:?}, but must be a number above zero"))?
            .get(),
    };
    let world = weftlink::init()?;
    let Solution { u, iterations, residual, error } = solve(&world, side)?;
    if world.rank() == 0 {
        println!("{side} x {side} unknowns, of which rank 0 of {} has {}", world.size(), u.len());
        println!("{iterations} iterations, residual {residual:.2e}, error {error:.2e}");
    }
    Ok(())
}

fn main() -> ExitCode {
    let outcome = run().inspect_err(|error| eprintln!("conjugate_gradient: {error}"));
    if outcome.is_ok() { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}
