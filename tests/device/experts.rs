//! Dispatch and combine on device memory give the bits that they give on the host's.

use weftlink::experts::{Batch, Config, MASKED, Mode, Quantisation};
use weftlink::{DeviceBuffer, Error, Vendor, bf16};

use crate::jobs::run;
use crate::runtimes::fail_copy;

const HIDDEN: usize = 3000;
const MOST_ROWS: usize = 3 * 20 * 2;

/// Rank 0 has no tokens.
fn inputs(rank: usize) -> (Vec<bf16>, Vec<i32>, Vec<f32>) {
    let count = 10 * rank;
    let value = |at: usize| bf16::from_f32(((at + rank) as f32).sin());
    let choice = |at: usize| if at % 7 == 3 { MASKED } else { ((3 * at + rank) % 5) as i32 };
    let weights = (0..2 * count).map(|at| 1.0 / (at + 1) as f32).collect();
    ((0..count * HIDDEN).map(value).collect(), (0..2 * count).map(choice).collect(), weights)
}

#[test]
fn every_buffer_may_lie_on_a_gpu() {
    for (backend, mode, quantisation) in [
        ("shm", Mode::LowLatency, None),
        ("tcp", Mode::LowLatency, Some(Quantisation::Fp8)),
        ("nic", Mode::Throughput, Some(Quantisation::Int8)),
    ] {
        run(backend, |world, gpu| {
            let config = Config::new(5, HIDDEN, 2).mode(mode).max_tokens(20);
            let mut dispatcher = config.quantisation(quantisation).build::<bf16>(world)?;
            let (tokens, choices, weights) = inputs(world.rank());
            let on_host = Batch::new(&tokens, &choices, &weights);
            let (mut rows, mut output) = (vec![bf16::ZERO; MOST_ROWS * HIDDEN], tokens.clone());
            let route = dispatcher.dispatch(on_host, &mut rows)?;
            dispatcher.combine(&route, &rows, &mut output)?;
            assert!(route.rows() > 0 && (output != tokens || tokens.is_empty()));

            let its_tokens = DeviceBuffer::from_slice(gpu, &tokens)?;
            let its_choices = DeviceBuffer::from_slice(gpu, &choices)?;
            let its_weights = DeviceBuffer::from_slice(gpu, &weights)?;
            let on_device = Batch::new(&its_tokens, its_choices.slice(..), &its_weights);
            for in_halves in [false, true] {
                let mut its_rows = DeviceBuffer::zeroed(gpu, rows.len())?;
                let mut its_output = DeviceBuffer::zeroed(gpu, output.len())?;
                if in_halves {
                    dispatcher.dispatch_send(on_device)?;
                    let route = dispatcher.dispatch_receive(its_rows.slice_mut(..))?;
                    dispatcher.combine_send(&route, &its_rows)?;
                    dispatcher.combine_receive(&mut its_output)?;
                } else {
                    let route = dispatcher.dispatch(on_device, &mut its_rows)?;
                    dispatcher.combine(&route, &its_rows, &mut its_output)?;
                }
                assert!(its_rows.to_vec()? == rows && its_output.to_vec()? == output);
            }

            if quantisation.is_some() {
                let mut values = vec![0; MOST_ROWS * HIDDEN];
                let mut scales = vec![0.0; MOST_ROWS * dispatcher.scales_per_row()];
                let mut its_values = DeviceBuffer::from_slice(gpu, &values)?;
                let mut its_scales = DeviceBuffer::from_slice(gpu, &scales)?;
                dispatcher.dispatch_send(on_host)?;
                dispatcher.dispatch_receive_quantised(&mut values, &mut scales)?;
                dispatcher.dispatch_send(on_device)?;
                dispatcher.dispatch_receive_quantised(&mut its_values, &mut its_scales)?;
                assert!(its_values.to_vec()? == values && its_scales.to_vec()? == scales);
            }
            Ok(())
        });
    }
}

#[test]
fn a_gpu_that_fails_in_a_dispatch_fails_every_rank() {
    run("shm", |world, gpu| {
        let mut dispatcher = Config::new(5, HIDDEN, 2).build::<bf16>(world)?;
        let (tokens, choices, weights) = inputs(1);
        let tokens = DeviceBuffer::from_slice(gpu, &tokens)?;
        world.barrier()?;
        if world.rank() == 0 {
            fail_copy(Vendor::Cuda, 1);
        }
        let mut rows = vec![bf16::ZERO; MOST_ROWS * HIDDEN];
        let batch = Batch::new(&tokens, &choices, &weights);
        let error = dispatcher.dispatch(batch, &mut rows).unwrap_err();
        assert!(
            error.to_string().contains("on CUDA device 0: an illegal memory access"),
            "{error}"
        );
        assert_eq!(matches!(error, Error::Abandoned { .. }), world.rank() > 0, "{error}");
        Ok(())
    });
}
