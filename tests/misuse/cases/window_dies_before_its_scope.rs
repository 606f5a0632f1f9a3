fn main() -> weftlink::Result<()> {
    let world = weftlink::init()?;
    let window = world.window(8)?;
    world.scope(|scope| {
        #[cfg(misuse)]
        let window = world.window(8)?;
        scope.put(&window, &[0u8; 8], 0, 0)?;
        Ok(())
    })
}
