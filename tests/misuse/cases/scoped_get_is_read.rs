fn main() -> weftlink::Result<()> {
    let world = weftlink::init()?;
    let (window, mut buffer) = (world.window(8)?, [0u8; 8]);
    world.scope(|scope| {
        let get = scope.get(&window, &mut buffer, 0, 0)?;
        #[cfg(misuse)]
        dbg!(buffer.first());
        dbg!(get.wait()?.1.first());
        Ok(())
    })
}
