//! The example solver, on several ranks against one.

#[path = "../../../examples/conjugate_gradient.rs"]
#[expect(dead_code, reason = "its `main` is not called")]
mod example;

use serde::{Deserialize, Serialize};
use weftlink_bootstrap::under_launcher;
use weftlink_transport::settings::Settings;

use crate::launcher::run;
use crate::printed::Printed;

/// Fewer rows than ranks, one row for some ranks, and rows that no job divides evenly.
const SIDES: [usize; 4] = [1, 3, 7, 37];

#[derive(Serialize, Deserialize)]
struct Answer {
    /// The whole grid.
    u: Vec<f64>,
    iterations: usize,
    residual: f64,
    error: f64,
}

/// Solves each grid as one rank of a job. Rank 0 collects the bands and prints the answers.
fn take_part() -> weftlink::Result<()> {
    let world = weftlink::init()?;
    let mut answers = Vec::new();
    for side in SIDES {
        let example::Solution { mut u, iterations, residual, error } =
            example::solve(&world, side)?;
        if world.rank() > 0 {
            world.send(&u, 0, 1)?;
            continue;
        }
        for rank in 1..world.size() {
            let start = u.len();
            u.resize(start + world.probe(rank, 1)?.bytes / size_of::<f64>(), 0.0);
            world.recv(&mut u[start..], rank, 1)?;
        }
        answers.push(Answer { u, iterations, residual, error });
    }
    if world.rank() == 0 {
        // Each rank's test harness writes to stdout.
        serde_json::to_writer(std::io::stderr(), &answers).unwrap();
    }
    Ok(())
}

fn answers_of(ranks: usize, backend: &str) -> Vec<Answer> {
    let mut command = run(&["-n", &ranks.to_string(), "--backend", backend, "--"]);
    command.arg(std::env::current_exe().unwrap());
    command.args(["--exact", "conjugate_gradient::many_ranks_give_the_answer_of_one"]);
    let printed = Printed::by(&mut command);
    assert_eq!(printed.code, Some(0), "{printed:#?}");
    serde_json::from_str(&printed.stderr).unwrap()
}

/// Starts copies of itself as the ranks.
#[test]
fn many_ranks_give_the_answer_of_one() {
    if under_launcher(&Settings::from_env()) {
        return take_part().unwrap();
    }
    let alone = answers_of(1, "shm");
    for (answer, side) in alone.iter().zip(SIDES) {
        let coordinate = |index: usize| (index + 1) as f64 / (side + 1) as f64;
        assert_eq!(answer.u.len(), side * side);
        for (at, value) in answer.u.iter().enumerate() {
            let (x, y) = (coordinate(at % side), coordinate(at / side));
            assert!((value - x * (1.0 - x) * y * (1.0 - y * y)).abs() < 1e-10, "{side}: {at}");
        }
        // An eigenvector would take one iteration, and test little.
        assert!(answer.iterations >= side);
    }
    for (ranks, backend) in [2, 3, 5, 8].into_iter().flat_map(|n| [(n, "shm"), (n, "tcp")]) {
        let answers = answers_of(ranks, backend);
        assert_eq!(answers.len(), SIDES.len());
        for ((answer, alone), side) in answers.iter().zip(&alone).zip(SIDES) {
            let case = format!("side {side} on {ranks} ranks over {backend}");
            assert_eq!(answer.u.len(), alone.u.len(), "{case}");
            assert!(answer.u.iter().zip(&alone.u).all(|(a, b)| (a - b).abs() < 1e-12), "{case}");
            assert!(answer.iterations.abs_diff(alone.iterations) <= 1, "{case}");
            assert!(answer.residual < 2e-10 && answer.error < 1e-9, "{case}");
        }
    }
}
