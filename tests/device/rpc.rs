//! Remote calls that lend device memory, with both ends in this process.

use std::sync::Arc;

use weftlink::rpc::{Config, Method, RunOn, Service};
use weftlink::{Builder, DeviceBuffer};

use crate::nic::Nic;
use crate::runtimes::{Turn, usable};

/// Copies the input's second half to the output's, through the host or through a GPU.
const COPY: Method<bool, ()> = Method::new("copy");
const HALF: usize = 100_000;

#[test]
fn a_handler_pulls_from_and_pushes_to_a_gpu() {
    let turn = Turn::take();
    let words = Vec::from_iter(0..2 * HALF as u32);
    for (gpu, backend) in turn.gpus().into_iter().zip(["nic", "tcp"].map(usable)) {
        let service = Service::new().method(COPY, RunOn::Poller, move |request, is_through_gpu| {
            let (mut host, mut device) =
                (vec![0u32; HALF], DeviceBuffer::<u32>::zeroed(gpu, HALF)?);
            if is_through_gpu {
                request.pull(4 * HALF, &mut device)?;
                return Ok(request.push(4 * HALF, &device)?);
            }
            request.pull(4 * HALF, &mut host)?;
            Ok(request.push(4 * HALF, &host)?)
        });
        let builder = Builder::new().secret("the secret of these tests");
        let builder = builder.register(Arc::new(Nic::new(true, true))).backend(backend);
        let server = builder.clone().rpc_server("127.0.0.1:0", service, &Config::new()).unwrap();
        let client = builder.rpc_client(&server.address().to_string()).unwrap();
        let input = DeviceBuffer::from_slice(gpu, &words).unwrap();
        for is_through_gpu in [false, true] {
            let mut output = DeviceBuffer::<u32>::zeroed(gpu, 2 * HALF).unwrap();
            client.call_lending(COPY, &is_through_gpu, &input.slice(..), &mut output).unwrap();
            assert!(output.to_vec().unwrap() == [&[0; HALF], &words[HALF..]].concat());
        }
    }
}
