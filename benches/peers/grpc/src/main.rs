//! An empty unary call of `tonic`. Each end has one thread, which spares it every hand-over.
//!
//!     grpc-peer serve tcp | grpc-peer serve SOCKET_FILE    prints its URL
//!     grpc-peer call URL                                   prints a round trip, in µs

use std::convert::Infallible;
use std::time::{Duration, Instant};

use tokio_stream::wrappers::UnixListenerStream;
use tonic::transport::server::TcpIncoming;
use tonic::transport::{Endpoint, Server};
use tonic::{Request, Response, Status};
use tonic_prost::ProstCodec;
use tower::service_fn;

type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error>>;

const BATCHES: usize = 15;
const BATCH_TIME: Duration = Duration::from_millis(20);

async fn serve(place: &str) -> Result {
    let service = service_fn(async |request: http::Request<tonic::body::Body>| {
        let empty = service_fn(async |_: Request<()>| Ok::<_, Status>(Response::new(())));
        let mut grpc = tonic::server::Grpc::new(ProstCodec::<(), ()>::default());
        Ok::<_, Infallible>(grpc.unary(empty, request).await)
    });
    if place == "tcp" {
        let incoming = TcpIncoming::bind(([127, 0, 0, 1], 0).into())?.with_nodelay(Some(true));
        println!("http://{}", incoming.local_addr()?);
        Server::builder().serve_with_incoming(service, incoming).await?;
    } else {
        let incoming = UnixListenerStream::new(tokio::net::UnixListener::bind(place)?);
        println!("unix://{place}");
        Server::builder().serve_with_incoming(service, incoming).await?;
    }
    Ok(())
}

async fn call(url: &str) -> Result {
    let channel = Endpoint::from_shared(url.to_owned())?.connect().await?;
    let (mut client, mut times) = (tonic::client::Grpc::new(channel), Vec::new());
    for _ in 0..BATCHES {
        let (start, mut calls) = (Instant::now(), 0);
        while start.elapsed() < BATCH_TIME {
            client.ready().await?;
            let path = http::uri::PathAndQuery::from_static("/bench.Bench/Empty");
            client.unary(Request::new(()), path, ProstCodec::<(), ()>::default()).await?;
            calls += 1;
        }
        times.push(start.elapsed() / calls);
    }
    times.sort_unstable();
    println!("{}", times[BATCHES / 2].as_secs_f64() * 1e6);
    Ok(())
}

fn main() -> Result {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    match &Vec::from_iter(std::env::args().skip(1))[..] {
        [role, place] if role == "serve" => runtime.block_on(serve(place)),
        [role, url] if role == "call" => runtime.block_on(call(url)),
        _ => Err("give `serve tcp`, `serve SOCKET_FILE` or `call URL`".into()),
    }
}
