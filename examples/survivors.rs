//! Solves a dense system Ax = b by Jacobi's method, and finishes although ranks die.
//!
//! Every rank has all of x, and updates its share of the rows, so any survivors can go on. Each
//! argument, as RANK@SWEEP, has a rank kill itself.
//!
//! ```sh
//! cargo build --release --example survivors
//! weftlink run -n 4 --keep-going -- target/release/examples/survivors 2@10
//! ```

use std::process::ExitCode;

use weftlink::{Communicator, Error, Op, Result};

const UNKNOWNS: usize = 300;
const TOLERANCE: f64 = 1e-12;

/// An entry of A, whose diagonal outweighs the rest of its row.
fn entry(row: usize, column: usize) -> f64 {
    if row == column { 15.0 } else { 1.0 / (1 + row.abs_diff(column)) as f64 }
}

fn exact(row: usize) -> f64 {
    (row as f64).cos()
}

/// Sweeps until x has settled. It changes `x` only to what a whole sweep has given.
fn iterate(world: &Communicator, x: &mut [f64], before_sweep: &mut impl FnMut()) -> Result<()> {
    // A failure may have left some ranks a sweep behind.
    let mut next = x.to_vec();
    world.broadcast(&mut next, 0)?;
    loop {
        x.copy_from_slice(&next);
        before_sweep();
        next.fill(0.0);
        for row in (world.rank()..UNKNOWNS).step_by(world.size()) {
            let terms =
                (0..UNKNOWNS).map(|column| entry(row, column) * (exact(column) - x[column]));
            next[row] = x[row] + terms.sum::<f64>() / entry(row, row);
        }
        world.allreduce_in_place(&mut next, Op::Sum)?;
        if x.iter().zip(&next).all(|(old, new)| (old - new).abs() < TOLERANCE) {
            return Ok(());
        }
    }
}

/// Gives the ranks that are left, and the answer.
fn solve(
    mut world: Communicator,
    mut before_sweep: impl FnMut(),
) -> Result<(Communicator, Vec<f64>)> {
    let mut x = vec![0.0; UNKNOWNS];
    loop {
        let result = iterate(&world, &mut x, &mut before_sweep);
        match &result {
            Ok(()) => {}
            // The others may be waiting for this rank.
            Err(error @ Error::PeerLost { .. }) => world.abort(error)?,
            Err(error) => return Err(error.clone()),
        }
        // A last sweep can succeed here and fail elsewhere, so no rank leaves until all can.
        let agreement = world.agree(result.is_ok().into())?;
        if agreement.flags == 1 && agreement.lost.is_empty() {
            return Ok((world, x));
        }
        world = world.shrink()?;
    }
}

pub(crate) fn run(deaths: &[String]) -> Result<String> {
    let world = weftlink::init()?;
    let (rank, mut sweep) = (world.rank(), 0);
    let (world, x) = solve(world, || {
        sweep += 1;
        if deaths.contains(&format!("{rank}@{sweep}")) {
            // SAFETY: it has no precondition.
            unsafe { libc::raise(libc::SIGKILL) };
        }
    })?;
    let error =
        x.iter().enumerate().map(|(row, value)| (value - exact(row)).abs()).fold(0.0, f64::max);
    let report = format!(
        "{} ranks finished, after {sweep} sweeps, with an error of {error:.0e}\n",
        world.size()
    );
    Ok(if world.rank() == 0 { report } else { String::new() })
}

fn main() -> ExitCode {
    let outcome = run(&Vec::from_iter(std::env::args().skip(1))).map(|report| print!("{report}"));
    let outcome = outcome.inspect_err(|error| eprintln!("survivors: {error}"));
    if outcome.is_ok() { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}
