# Builds the test of the API as a user of the installed package would.
cmake_minimum_required(VERSION 3.16)
project(ferro_ep_tests C)
find_package(ferro_ep 0.1 REQUIRED)
find_package(Threads REQUIRED)

foreach(library ferro_ep static)
  add_executable(api_${library} api.c)
  target_link_libraries(api_${library} ferro_ep::${library} Threads::Threads)
endforeach()
