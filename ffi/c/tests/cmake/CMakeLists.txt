# Builds the test program against an installation: as C with each library, and the header as C++.
cmake_minimum_required(VERSION 3.16)
project(user C CXX)
find_package(weftlink 0.1 REQUIRED)
find_package(Threads REQUIRED)

file(GLOB sources ../program/*.c)
add_executable(shared ${sources})
target_link_libraries(shared weftlink::weftlink Threads::Threads)
add_executable(static ${sources})
target_link_libraries(static weftlink::static)
add_executable(cxx hello.cpp)
target_compile_options(cxx PRIVATE -std=c++11 -pedantic -Wall -Wextra -Werror)
target_link_libraries(cxx weftlink::weftlink)
