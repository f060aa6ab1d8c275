# Defines ferro_ep::ferro_ep, which is shared, and ferro_ep::static.
if(TARGET ferro_ep::ferro_ep)
  return()
endif()
get_filename_component(_ferro_ep_prefix "${CMAKE_CURRENT_LIST_DIR}/../../.." ABSOLUTE)

add_library(ferro_ep::ferro_ep SHARED IMPORTED)
set_target_properties(ferro_ep::ferro_ep PROPERTIES
  IMPORTED_LOCATION "${_ferro_ep_prefix}/lib/libferro_ep.so.0"
  IMPORTED_SONAME libferro_ep.so.0
  INTERFACE_INCLUDE_DIRECTORIES "${_ferro_ep_prefix}/include")

add_library(ferro_ep::static STATIC IMPORTED)
set_target_properties(ferro_ep::static PROPERTIES
  IMPORTED_LOCATION "${_ferro_ep_prefix}/lib/libferro_ep.a"
  INTERFACE_INCLUDE_DIRECTORIES "${_ferro_ep_prefix}/include"
  INTERFACE_LINK_OPTIONS "LINKER:--gc-sections"
  INTERFACE_LINK_LIBRARIES "pthread;dl;m;rt")
unset(_ferro_ep_prefix)
