from benchmarks.gpu.suite import main

main()  # from a module that the spawned processes can import
