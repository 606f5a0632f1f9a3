//! A key-value store under Tokio. Keys ride in the messages, and values pass by reference.
//!
//! ```sh
//! cargo run --release --example key_value                        # both ends
//! cargo run --release --example key_value serve 127.0.0.1:7500   # or one, and then the other
//! cargo run --release --example key_value use 127.0.0.1:7500
//! ```

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use weftlink::Builder;
use weftlink::rpc::{Config, HandlerError, Method, Request, Server, Service};

type Result<T> = std::result::Result<T, HandlerError>;
type Store = Arc<Mutex<HashMap<String, Arc<Vec<u8>>>>>;

/// The value is the call's input.
const PUT: Method<String, ()> = Method::new("put");
/// The value goes to the call's output, and the reply is its length.
const GET: Method<String, Option<usize>> = Method::new("get");

const LARGEST_VALUE: usize = 64 << 20;
pub(crate) const TASKS: usize = 16;

async fn put(store: Store, request: &Request, key: String) -> Result<()> {
    if request.input_bytes() > LARGEST_VALUE {
        return Err(format!("a value may have up to {LARGEST_VALUE} bytes").into());
    }
    let (pulled, value) = request.start_pull(0, vec![0; request.input_bytes()]).await;
    pulled?;
    store.lock().unwrap().insert(key, Arc::new(value));
    Ok(())
}

async fn get(store: Store, request: &Request, key: String) -> Result<Option<usize>> {
    let Some(value) = store.lock().unwrap().get(&key).cloned() else { return Ok(None) };
    let (pushed, value) = request.start_push(0, value).await;
    Ok(pushed.map(|()| Some(value.len()))?)
}

/// The polling thread only hands each call to a task of the caller's runtime.
pub(crate) fn serve(builder: Builder, address: &str) -> Result<Server> {
    let (runtime, store) = (tokio::runtime::Handle::current(), Store::default());
    let (for_get, store_for_get) = (runtime.clone(), store.clone());
    let service = Service::new()
        .deferred(PUT, move |responder, key| {
            let store = store.clone();
            runtime.spawn(async move {
                let result = put(store, &responder, key).await;
                responder.reply(result);
            });
        })
        .deferred(GET, move |responder, key| {
            let store = store_for_get.clone();
            for_get.spawn(async move {
                let result = get(store, &responder, key).await;
                responder.reply(result);
            });
        });
    Ok(builder.rpc_server(address, service, &Config::new())?)
}

/// Puts and gets values in many tasks at once, and counts those that came back unchanged.
pub(crate) async fn use_store(builder: Builder, address: &str) -> Result<usize> {
    let address = address.to_owned();
    let client = tokio::task::spawn_blocking(move || builder.rpc_client(&address)).await??;
    let mut tasks = tokio::task::JoinSet::<Result<bool>>::new();
    for number in 0..TASKS {
        let (client, key) = (client.clone(), format!("key {number}"));
        tasks.spawn(async move {
            let value = vec![number as u8; 16 << number];
            let (put, value, ()) = client.start_lending(PUT, &key, value, ()).await;
            put?;
            let (len, (), got) = client.start_lending(GET, &key, (), vec![0u8; 1 << 20]).await;
            Ok(len?.is_some_and(|len| got[..len] == value))
        });
    }
    tasks.join_all().await.into_iter().map(|is_same| is_same.map(usize::from)).sum()
}

fn main() -> Result<()> {
    let arguments = Vec::from_iter(std::env::args().skip(1));
    tokio::runtime::Builder::new_current_thread().build()?.block_on(async {
        let (_server, address) = match &arguments[..] {
            [role, address] if role == "use" => (None, address.clone()),
            [role, address] if role == "serve" => {
                let server = serve(Builder::new(), address)?;
                println!("serving at {}", server.address());
                return std::future::pending().await;
            }
            [] => {
                let server = serve(Builder::new(), "127.0.0.1:0")?;
                let address = server.address().to_string();
                (Some(server), address)
            }
            _ => return Err("give `serve HOST:PORT`, `use HOST:PORT` or nothing".into()),
        };
        println!("{} of {TASKS} values came back", use_store(Builder::new(), &address).await?);
        Ok(())
    })
}
